"""A four-class stream that a model predicts about 98% right, and labels that are shifted by one."""

from random import Random

CLASS_COUNT = 4


def generate_examples(prefix, count, labeller="desk", shift=0):
    """Return `count` examples, seeded by `prefix`, with each label `shift` classes off."""
    random = Random(prefix)
    examples = []
    for index in range(count):
        true_class = random.randrange(CLASS_COUNT)
        word_classes = [
            true_class if random.random() < 0.8 else random.randrange(CLASS_COUNT) for _ in range(5)
        ]
        words = [f"k{word_class}x{random.randrange(30)}" for word_class in word_classes]
        words += [f"w{random.randrange(300)}" for _ in range(3)]
        examples.append(
            {
                "id": f"{prefix}-{index}",
                "features": {"text": " ".join(words)},
                "label": f"c{(true_class + shift) % CLASS_COUNT}",
                "labeller": labeller,
            }
        )
    return examples


def generate_mislabeled(prefix):
    """Return 300 shifted examples, whose labeller is `prefix`."""
    return generate_examples(prefix, 300, labeller=prefix, shift=1)


def make_retractions(examples):
    return [{"id": example["id"], "retract": True} for example in examples]


TEST_EXAMPLES = generate_examples("test", 1000)


def compute_accuracy(predicted_classes):
    """Return the accuracy of one predicted class for each of `TEST_EXAMPLES`."""
    pairs = zip(predicted_classes, TEST_EXAMPLES, strict=True)
    return sum(name == example["label"] for name, example in pairs) / len(TEST_EXAMPLES)
