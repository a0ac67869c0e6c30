"""The limits that users can meet. docs/limits.md states them."""

MAX_TUPLE_BYTES = 16 << 20
MAX_TASKS = 65_535
MAX_TASKS_PER_WORKER = 5000
MAX_FIELDS = 50_000
MAX_NAME_LENGTH = 100
MAX_REQUEST_BYTES = 8 << 20
MAX_SIGNAL_BYTES = 64 << 10
