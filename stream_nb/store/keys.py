"""The Redis key names of a model. docs/architecture.md describes the contents of each key."""

#: The version of the stored layout. migrations.py handles older ones.
FORMAT_VERSION = 2


class KeyNames:
    """The key names of one model. They are part of the stored format."""

    def __init__(self, model_name: str) -> None:
        #: The braces are a hash tag, which keeps all of a model's keys in one Cluster hash slot.
        self.prefix = f"stream-nb:{{{model_name}}}:"
        self.meta = self.prefix + "meta"
        self.classes = self.prefix + "classes"
        self.tables = self.prefix + "tables"
        self.offsets = self.prefix + "offsets"
        self.segments = self.prefix + "segments"
        self.counters = self.prefix + "tally"
        self.changelog = self.prefix + "log"
        self.commit_lock = self.prefix + "turn"
        self.workers = self.prefix + "workers"
        self.history = self.prefix + "history"

    def get_table_key(self, table_name: str) -> str:
        """Return the key of the hash that holds a table's count entries."""
        return self.prefix + table_name

    def get_segment_key(self, segment_name: str) -> str:
        """Return the key of the string that holds a segment's records."""
        return f"{self.prefix}ids:{segment_name}"

    def get_blocks_key(self, segment_name: str) -> str:
        """Return the key of the hash that holds a compressed segment's frames, by block index."""
        return f"{self.prefix}blocks:{segment_name}"

    def get_times_key(self, segment_name: str) -> str:
        """Return the key of the string that holds a segment's time marks."""
        return f"{self.prefix}times:{segment_name}"

    def get_index_key(self, segment_name: str) -> str:
        """Return the key of the string that holds a segment's index."""
        return f"{self.prefix}index:{segment_name}"
