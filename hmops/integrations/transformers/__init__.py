"""Move a transformers model onto hmops. Importing this also registers the experts implementation "hmops"."""

try:
    from transformers.integrations.moe import ExpertsInterface

    from hmops.integrations.transformers import released  # noqa: F401 (it lets released pickles open)
    from hmops.integrations.transformers.balancer import LoadBalancer
    from hmops.integrations.transformers.loading import load
    from hmops.integrations.transformers.loss_logger import IndexerLossLogger
    from hmops.integrations.transformers.parts.experts import experts_forward
    from hmops.integrations.transformers.patching import patch, patch_report, unpatch
except ImportError as error:
    raise ImportError(
        f"hmops.integrations.transformers needs a transformers with DeepSeek-V4, such as 5.27 ({error}). "
        "Install it with: pip install 'hmops[transformers]'"
    ) from error

ExpertsInterface.register("hmops", experts_forward)

__all__ = ["IndexerLossLogger", "LoadBalancer", "load", "patch", "patch_report", "unpatch"]
