"""The verdict on one backend."""

from dataclasses import dataclass

from hmops.testing._deviation import Deviation
from hmops.testing._flat import Mismatch
from hmops.testing._variants import AS_GIVEN, Variant


@dataclass(frozen=True)
class Comparison:
    """How one backend did on one call.

    Attributes:
        backend: The backend's name.
        deviations: The worst element of each output, gradient and tangent.
        declined: The backend's reason for not serving the call, if it has one.
        exception: What the call raised. A changed input or a store out of bounds is an AssertionError.
        variant: The variant of the call that failed. It prints as, say, "with weight frozen", and as nothing if the
            figures are those of the call as it was given.
    """

    backend: str
    deviations: tuple[Deviation, ...] = ()
    declined: str | None = None
    exception: Exception | None = None
    variant: Variant = AS_GIVEN

    @property
    def worst(self) -> Deviation | None:
        """The deviation that uses the most of its tolerance."""
        return max(self.deviations, key=lambda found: found.ratio, default=None)

    @property
    def failed(self) -> bool:
        """Whether the call raised, or a result is beyond its tolerance. Declining is no failure."""
        return self.exception is not None or any(found.ratio > 1 for found in self.deviations)

    def __str__(self) -> str:
        subject = f"backend {self.backend}" + f" {self.variant}" * (self.variant != AS_GIVEN)
        if isinstance(self.exception, Mismatch):
            return f"{subject}: {self.exception}"
        if self.exception is not None:
            return f"{subject} raised {type(self.exception).__name__}: {self.exception}"
        if self.failed:
            return f"{subject}: " + "; ".join(str(found) for found in self.deviations if found.ratio > 1)
        if self.declined is not None:
            return f"{subject} declined: {self.declined}"
        return f"{subject} agrees, using {self.worst.ratio if self.worst else 0:.0%} of the tolerance"
