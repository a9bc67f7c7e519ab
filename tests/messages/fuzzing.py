"""Seeded JSON, valid and corrupt. Run this module to decode it in every layout."""

import json
import sys
from random import Random

from stream_nb.learner.batch import RowKind
from stream_nb.messages.decoder import Decoder
from stream_nb.settings import Settings
from tests.messages.decoding import describe_rows, make_messages

KEYS = [
    *(b'"%b"' % name for name in b"id label features a b a.b a.id x".split() * 2),
    *(b'"retract"', b'"labeller"', rb'"\u0069d"', b'""', '"é"'.encode(), rb'"\u00e9\n"'),
]
STRING_PARTS = [
    *(b"a", b"true", b" ", b"|", b"{", b"x" * 7, b"y" * 15, b"z" * 33, b"\x7f"),
    *rb"\" \\ \/ \b \f \n \r \t \u0000 \u007F \u0080 \u07ff \u0800 \uffff \ud83d\uDE00".split(),
    *map(str.encode, "\x80é\u07ff\u0800語\ud7ff\ue000\U00010000\U0010ffff"),
]
#: Bytes that are invalid somewhere in JSON or in UTF-8.
CORRUPTIONS = [
    *(bytes([byte]) for byte in b'{}[]",:\\-+.eE01 \t\n\r\f\0\x1f\x80\xbf\xc2\xe0\xf0\xff'),
    *rb"\u \u12 \u00g0 \ud800 \udc00 \ud800\u0041 \udbff\udfff \x NaN -Infinity tru nul".split(),
    *(b"\xc0\x80", b"\xe0\x9f\xbf", b"\xed\xa0\x80", b"\xf0\x8f\xbf\xbf", b"\xf4\x90\x80\x80"),
]
LAYOUTS = [
    {"with_event": True},
    {"features_at": "."},
    {"features_at": "a", "id_at": ("a.id", "id"), "label_at": "a.b", "where": "b!={label}"},
    {"features_at": "a", "id_at": ("@key",), "label_at": "@header.h", "where": "x!=1,true"},
    {"split": "a", "features_at": ".", "id_at": ("@key.id",), "with_event": True},
    {"split": ".", "label_at": "a.b"},
    {"labels": "events", "labels_label_at": "a.b"},
    {"fields": (("x", "ignore"), ("a.*", "ignore")), "with_event": True},
    {"fields": (("*", "ignore"), ("b", "text")), "features_at": "a", "with_event": True},
]


def generate_number(random):
    def generate_digits():
        return "".join(random.choices("00019", k=random.choice([1, 1, 2, 3, 25])))

    text = random.choice(["", "-"]) + (generate_digits().lstrip("0") or "0")
    if random.random() < 0.5:
        text += "." + generate_digits()
    if random.random() < 0.4:
        exponent = random.choice([0, 1, 2, 3, 24, 298, 299, 300, 301, 302, 10**9])
        text += random.choice("eE") + random.choice(["", "+", "-", "0"]) + str(exponent)
    return text.encode()


def generate_scalar(random):
    choice = random.random()
    if choice < 0.3:
        return generate_number(random)
    if choice < 0.5:
        return random.choice([b"true", b"false", b"null", b"null", b"1", b'""'])
    return b'"%b"' % b"".join(random.choices(STRING_PARTS, k=random.randrange(5)))


def pad_token(random, token):
    return token if random.random() < 0.9 else random.choice([b" %b", b"%b\r\n", b"\t%b "]) % token


def generate_object(random, depth=0):
    members = [
        pad_token(random, key) + b":" + generate_value(random, depth + 1, key == b'"features"')
        for key in random.choices(KEYS, k=random.randrange(6 - depth))
    ]
    return b"{%b}" % pad_token(random, b",".join(members))


def generate_value(random, depth, prefers_object=False):
    choice = random.random() if depth < 4 else 1
    if choice < (0.8 if prefers_object or not depth else 0.25):
        value = generate_object(random, depth)
        if choice < 0.02:
            value = json.dumps(value.decode()).encode()
    elif choice < (0.95 if not depth else 0.35):
        items = [generate_value(random, depth + 1, True) for _ in range(random.randrange(3))]
        value = b"[%b]" % b",".join(items)
    else:
        value = generate_scalar(random)
    return pad_token(random, value)


def corrupt_value(random, value):
    offset = random.randrange(len(value) + 1)
    if random.random() < 0.2:
        return value[:offset]
    insertion = random.choice([b"", *CORRUPTIONS])
    return value[:offset] + insertion + value[offset + random.randrange(2) :]


def generate_values(random, count):
    """Return `count` JSON texts, mostly objects. About a third have been corrupted."""
    values = [generate_value(random, 0) for _ in range(count)]
    return [corrupt_value(random, value) if random.random() < 0.35 else value for value in values]


def generate_batch(random, count):
    keys = [value if random.random() < 0.8 else None for value in generate_values(random, count)]
    headers = [[("h", random.choice([None, *CORRUPTIONS]))] for _ in range(count)]
    return make_messages(generate_values(random, count), keys, headers)


def decode_batches(batch_count):
    """Return the number of events. Batches are small, so that many values end their buffer."""
    random = Random(0)
    decoders = [Decoder(Settings(**layout)) for layout in LAYOUTS]
    event_count = 0
    for _ in range(batch_count):
        messages = generate_batch(random, random.choice([1, 1, 1, 3, 100]))
        for decoder in decoders:
            batch = decoder.decode(messages)
            describe_rows(batch)  # fails unless the ids and the features are valid
            for raw_event in filter(None, batch.raw_events or ()):
                json.loads(raw_event)
            event_count += int((batch.kinds == RowKind.EVENT).sum())
    return event_count


if __name__ == "__main__":
    print(decode_batches(int(sys.argv[1])))
