"""What the parts of a model need to know about one call. The decoder makes it, and no module keeps it."""

import torch
from torch import Tensor

from hmops.integrations.transformers.documents import Documents


class Terms:
    """The sum of some layers' KL terms, for each batch row."""

    def __init__(self) -> None:
        self.total: Tensor | None = None
        self._needs_gradient = torch.is_grad_enabled()

    def add(self, term: Tensor | None) -> None:
        if term is None:
            return
        if self._needs_gradient and not torch.is_grad_enabled():
            raise RuntimeError(
                "the indexer loss would get no gradient, because a wrapper inside a decoder layer runs the attention "
                "without one: checkpoint whole layers, or pass use_reentrant=False"
            )
        self.total = term if self.total is None else self.total + term.to(self.total.device)


class Context:
    """Layers and attention get it as the keyword `hmops_context`, and run the stock code without it.

    Attributes:
        documents: The call's padding and packed documents.
        is_dense: Whether attention sees every entry, as in the indexers' warm-up.
        trains_indexers: Whether attention computes its KL term.
        token_weights: [B, S] in front order, what each token's KL divergence counts for. None means 1.
        terms: Where KL terms go. A layer that is given None returns its term as a last output.
    """

    def __init__(
        self,
        documents: Documents,
        is_dense: bool = False,
        trains_indexers: bool = False,
        token_weights: Tensor | None = None,
        terms: Terms | None = None,
    ) -> None:
        self.documents = documents
        self.is_dense = is_dense
        self.trains_indexers = trains_indexers
        self.token_weights = token_weights
        self.terms = terms

    def with_terms(self, terms: Terms | None) -> "Context":
        return Context(self.documents, self.is_dense, self.trains_indexers, self.token_weights, terms)

    def on(self, device: torch.device) -> "Context":
        """Under `device_map`, a layer may lie on another device than the decoder's input."""
        weights = None if self.token_weights is None else self.token_weights.to(device)
        return Context(self.documents.on(device), self.is_dense, self.trains_indexers, weights, self.terms)
