"""The argument `cache_gb`, which all caches of one call share."""

from dataclasses import dataclass
from numbers import Real


@dataclass
class Budget:
    """The bytes that are still free."""

    room: float

    @classmethod
    def of(cls, gigabytes: float) -> "Budget":
        """That of the user's argument."""
        if not (isinstance(gigabytes, Real) and gigabytes >= 0):
            raise ValueError(f"cache_gb must be a number of at least 0, not {gigabytes!r}.")
        return cls(gigabytes * 2**30)

    def take(self, size: int) -> bool:
        """Whether so many bytes are free, which then are no longer."""
        fits = size <= self.room
        self.room -= size * fits
        return fits
