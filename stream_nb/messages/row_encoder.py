"""Encodes decoded rows as messages in the default layout, for `send` and `serve`."""

import numpy as np

from stream_nb.learner.batch import DecodedBatch, RowKind
from stream_nb.messages.json_rows import CellMatrix, CellReference, JsonRowWriter
from stream_nb.native.columns import BytesColumn, PackedColumn, StringColumn

#: The default layout. `encode_rows` provides the columns in this order.
_MESSAGE_WRITER = JsonRowWriter(
    {
        key: CellReference(column, is_optional=True)
        for column, key in enumerate(["id", "features", "label", "labeller", "retract"])
    }
)


def encode_rows(decoded: DecodedBatch) -> BytesColumn:
    """Return each row as a message in the default layout."""
    features = decoded.features
    has_features = decoded.kinds <= RowKind.EXAMPLE
    labeller_indexes = np.zeros(len(decoded), np.int64)
    labeller_indexes[list(decoded.labellers)] = np.arange(1, len(decoded.labellers) + 1)
    is_retraction = decoded.kinds == RowKind.RETRACTION
    columns: list[PackedColumn] = [
        decoded.ids,
        BytesColumn(
            features.buffer, features.starts, np.where(has_features, features.ends, features.starts)
        ),
        StringColumn.from_items([label or "" for label in decoded.labels]),
        StringColumn.from_items(["", *decoded.labellers.values()]).take(labeller_indexes),
        StringColumn.from_items(["", "true"]).take(is_retraction.astype(np.int64)),
    ]
    matrix = CellMatrix.from_columns(columns, is_json=[False, True, False, False, True])
    return _MESSAGE_WRITER.write_rows(matrix)
