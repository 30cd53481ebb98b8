"""Reads the headers of a model's GGUF files, and picks the mmproj file that belongs to it."""

from pathlib import Path

from outlast.common.errors import InvalidInputError
from outlast.common.logs import logger
from outlast.frontend.hub.gguf_files import GgufFiles
from outlast.frontend.hub.gguf_names import stem_of
from outlast.models.loading.gguf.header import Header, read_header
from outlast.models.loading.gguf.source import GgufModel, describe_gguf


def read_gguf(files: GgufFiles, *, dummy: bool) -> tuple[list[Header], GgufModel]:
    """Returns the headers of the files that are used, with the mmproj last, and the model that they hold."""
    headers = sorted(map(read_header, files.parts), key=lambda header: str(header.metadata.get("split.no")).zfill(5))
    model = describe_gguf(headers, dummy=dummy)
    if projector := _projector_of(headers[0], files):
        try:
            model = describe_gguf(headers, projector, dummy=dummy)
        except InvalidInputError as error:
            logger.warning("The model takes no images. %s", error)
        if model.image_processor_config:
            logger.info("Using %s for images.", Path(projector.path).name)
            headers.append(projector)
    return headers, model


def _projector_of(model: Header, files: GgufFiles) -> Header | None:
    """A wrong projector of the right width would see nonsense, so something else must tie it to the model."""
    fitting = [header for path in files.projectors if (header := _read_projector(path)) and _fits(header, model)]
    stem, title = stem_of(model.path), stem_of(str(model.metadata.get("general.name", "")))
    by_file = [each for each in fitting if stem and stem_of(each.path) == stem]
    by_title = [each for each in fitting if title and _title_of(each) == title]
    unnamed = [each for each in fitting if files.are_paired or stem_of(each.path) in stem]
    found = by_file or by_title or ([] if files.has_other_models else unnamed)
    if len({(stem_of(each.path), _title_of(each)) for each in found}) > 1 and not (by_file or by_title):
        names = " and ".join(Path(each.path).name for each in found)
        raise InvalidInputError(
            f"{names} could each be the mmproj of {model.path}: keep only its own beside it, or set "
            "--language-model-only.",
            "model",
        )
    if fitting and not found:
        message = "%s is not used, since it may belong to another model there. If it is this one's, name it mmproj-%s."
        logger.info(message, fitting[0].path, Path(model.path).name)
    return found[0] if found else None


def _title_of(header: Header) -> str:
    return stem_of(str(header.metadata.get("general.name", "")))


def _read_projector(path: Path) -> Header | None:
    try:
        return read_header(path)
    except InvalidInputError as error:
        logger.warning("An mmproj file is skipped. %s", error)
        return None


def _fits(projector: Header, model: Header) -> bool:
    """Whether it is for images, and projects them to the model's width."""
    width = model.metadata.get(f"{model.metadata.get('general.architecture')}.embedding_length")
    widths = {size for name, tensor in projector.tensors.items() if name.startswith("mm.") for size in tensor.shape}
    return any(name.startswith("v.") for name in projector.tensors) and width in widths
