"""River and Vowpal Wabbit as in-memory learners, each with suitable preprocessing."""

import re
from collections import Counter
from functools import partial

from river import naive_bayes

_find_words = re.compile(r"\w+").findall
_sanitize = partial(re.compile(r"[\s:|]").sub, "_")

_PAIRS = "--ngram w2 -q ff"
#: The arguments by setting name. The first has the defaults.
VOWPAL_WABBIT_SETTINGS = {
    "Defaults": "",
    "Pairs": _PAIRS,
    "Pairs, rate 0.15": f"{_PAIRS} -l 0.15",
    "Pairs, logistic, rate 1": f"{_PAIRS} --loss_function logistic -l 1",
    "Pairs, logistic, rate 3": f"{_PAIRS} --loss_function logistic -l 3",
}


def _generate_tokens(features):
    for name, value in features.items():
        if isinstance(value, str) and " " in value:
            yield from (f"{name}={word}" for word in _find_words(value.lower()))
        else:
            yield f"{name}={value}"


def _is_number(value):
    return isinstance(value, int | float) and not isinstance(value, bool)


def count_tokens(features):
    """Return a binary bag of tokens."""
    return dict.fromkeys(_generate_tokens(features), 1)


def select_numbers(features):
    return {name: value for name, value in features.items() if _is_number(value)}


def select_categories(features):
    return {name: value for name, value in features.items() if not _is_number(value)}


class _CachedCategoricalNB(naive_bayes.CategoricalNB):
    """CategoricalNB with running totals. River sums them per lookup, which takes hours here."""

    def __init__(self):
        super().__init__()
        self.totals = Counter()

    def learn_one(self, x, y):
        super().learn_one(x, y)
        self.totals.update((field, y) for field in x)

    # The parameter names are River's: feature, value and class.
    def p_feature_given_class(self, f, v, c):
        value_counts = self.feature_counts[f]
        count = value_counts[v][c] if v in value_counts else 0
        return (count + self.alpha) / (self.totals[f, c] + self.alpha * max(1, len(value_counts)))


def get_river_models(stream):
    """Return {name: (model factory, preprocessor)} for River's models that suit `stream`."""
    models = {"Multinomial": (naive_bayes.MultinomialNB, count_tokens)}
    features = stream.rows[0][0]
    if not stream.is_text:
        models["Categorical"] = (_CachedCategoricalNB, dict)
    if select_numbers(features) and select_categories(features):
        models["Categorical, no numbers"] = (_CachedCategoricalNB, select_categories)
    if select_numbers(features):
        models["Gaussian"] = (naive_bayes.GaussianNB, select_numbers)
    return models


def evaluate_river(create_model, preprocess, rows):
    """Return the prequential accuracy of a River model on `rows`."""
    model = create_model()
    correct_count = 0
    for raw_features, label in rows:
        features = preprocess(raw_features)
        correct_count += model.predict_one(features) == label
        model.learn_one(features, label)
    return correct_count / len(rows)


def _split_namespaces(features):
    """Return the words of `features` in order, and the other values in Vowpal Wabbit's format."""
    words = []
    fields = []
    for name, value in features.items():
        if _is_number(value):
            fields.append(f"{_sanitize(name)}:{value}")
        elif isinstance(value, str) and " " in value:
            words += (_sanitize(f"{name}={word}") for word in _find_words(value.lower()))
        else:
            fields.append(_sanitize(f"{name}={value}"))
    return words, " ".join(fields)


def evaluate_vowpal_wabbit(stream):
    """Return the prequential accuracy of one-against-all under each of VOWPAL_WABBIT_SETTINGS.

    It knows the classes in advance, and takes numbers as numeric input.
    """
    from vowpalwabbit import Workspace

    class_numbers = {name: number for number, name in enumerate(stream.class_names, 1)}
    rows = [(*_split_namespaces(features), class_numbers[label]) for features, label in stream.rows]
    accuracies = {}
    for setting_name, arguments in VOWPAL_WABBIT_SETTINGS.items():
        model = Workspace(f"--oaa {len(class_numbers)} -b 24 --quiet {arguments}")
        correct_count = 0
        for words, fields, class_number in rows:
            # Word pairs need the words in order. Without them, a binary bag of words does better.
            line = f"|w {' '.join(words if arguments else dict.fromkeys(words))} |f {fields}"
            correct_count += model.predict(line) == class_number
            model.learn(f"{class_number} {line}")
        model.finish()
        accuracies[setting_name] = correct_count / len(rows)
    return accuracies
