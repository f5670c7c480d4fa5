"""The artifacts of `torch.compiler.save_cache_artifacts`. AOTAutograd's kind loads any bytes as a file."""

from pathlib import Path

from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache, AOTAutogradCacheArtifact
from torch.compiler._cache import CacheArtifactManager


def record_artifact(key: str, content: bytes) -> None:
    CacheArtifactManager.record_artifact(AOTAutogradCacheArtifact.type(), key, content)


def loaded_artifacts(key: str) -> list[Path]:
    """A name that starts with a dot is a file that is still being written."""
    return sorted(Path(AOTAutogradCache._get_tmp_dir_for_key(key)).glob("[!.]*"))
