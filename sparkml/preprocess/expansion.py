"""The limit on how far a packed file may expand."""

from sparkml.errors import SparkMLError

# Photos do not compress, and the emptiest real scans and masks reach about 100 to 1. A bomb reaches 1,000 to 1.
_MOST_EXPANSION, _ALWAYS_ALLOWED = 200, 2**30


def check_expansion(path: object, packed: int, unpacked: int) -> None:
    """Refuses a file of `packed` bytes that would expand to `unpacked`, if that is past the limit."""
    if unpacked > max(_ALWAYS_ALLOWED, packed * _MOST_EXPANSION):
        raise SparkMLError(
            f"{path} has {packed:,} bytes and would expand to at least {unpacked:,}, which is past the limit of "
            f"{_MOST_EXPANSION} times its size. If you trust it, unpack it yourself."
        )
