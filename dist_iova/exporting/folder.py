"""A folder from which other programs serve a run: vectors for a nearest-neighbour index, and an ONNX model."""

import json
import logging
from collections.abc import Sequence
from typing import Any

import torch

from dist_iova import models
from dist_iova.errors import InputError
from dist_iova.exporting.vector_tables import dimensions, item_tables, user_tables
from dist_iova.parallel.group import Group
from dist_iova.runs.folder import RunFolder
from dist_iova.serving.histories import Histories, store_to_serve
from dist_iova.serving.output import write_tables
from dist_iova.serving.vectors import has_vectors, ranks_by_vectors
from dist_iova.storage.files import Address, Location, sha256, staged_folder, write_manifest
from dist_iova.store.ids import ITEMS_FILE, USERS_FILE, as_text

log = logging.getLogger(__name__)

VERSION = 1
MODEL_FILE, ITEM_IDS_FILE = "model.onnx", "item_ids.json"


def write_export(
    run: RunFolder, out: Location, only: Sequence[str], data: Address | None, device: torch.device
) -> dict[str, Any]:
    name, parts = run.config.model.name, _choose_parts(run, only)
    if data is not None and "users" not in parts:
        raise InputError("--data gives users, but their vectors are not being exported. Leave it out.")
    histories = Histories.of_store(run.served, store_to_serve(run, data)) if "users" in parts else None
    model, item_ids = run.served.load_model(Group(device)), run.served.item_ids
    manifest: dict[str, Any] = {"model": name, "run": run.id, "parts": parts, "items": len(item_ids)}
    manifest["reading"] = run.data.summary.reading
    with staged_folder(out) as folder:
        if "items" in parts:
            write_tables(folder / ITEMS_FILE, item_tables(model, item_ids))
        if histories:
            manifest["users"] = write_tables(folder / USERS_FILE, user_tables(model, histories, item_ids))
        if parts != ["onnx"]:
            manifest |= dimensions(model)
            manifest["vectors_give_the_ranking"] = ranks_by_vectors(model)
        if "onnx" in parts:
            from dist_iova.exporting.onnx_file import rank_example, write_onnx

            served = rank_example(model)
            del model  # tracing loads the weights again
            write_onnx(run.served, served, folder / MODEL_FILE)
            (folder / ITEM_IDS_FILE).write_text(json.dumps(as_text(item_ids).to_pylist()), encoding="utf-8")
        manifest["sha256"] = {file.name: sha256(file) for file in sorted(folder.iterdir())}
        write_manifest(folder, "export", VERSION, manifest)
    if manifest.get("vectors_give_the_ranking") is False and "sparse_dimensions" not in manifest:
        log.warning("%s scores by more than its vectors, so their products do not give the lists of `recommend`.", name)
    return manifest


def _choose_parts(run: RunFolder, only: Sequence[str]) -> list[str]:
    name = run.config.model.name
    kind, no_vectors = models.find(name), None if has_vectors(run) else "has no vectors for items and users"
    no_onnx = None if kind.traceable else "cannot be written as ONNX"
    obstacles = {
        "items": no_vectors,
        "users": no_vectors,
        "onnx": no_onnx if kind.serves_cold_users else "cannot rank from a history, as an ONNX model must",
    }
    possible = [part for part, obstacle in obstacles.items() if not obstacle]
    if not possible:
        raise InputError(
            f"The model {name} {no_vectors}, and {obstacles['onnx']}. Use `recommend`, or train one such as iova."
        )
    for part in only:
        if part not in possible:
            problem = (
                f"but the model {name} {obstacles[part]}" if part in obstacles else "which is no part of an export"
            )
            raise InputError(f"--only is {part!r}, {problem}. Give {' or '.join(possible)}.")
    if not only and (obstacle := no_vectors or obstacles["onnx"]):
        log.warning("The model %s %s, so the export has only %s.", name, obstacle, " and ".join(possible))
    return [part for part in possible if part in only or not only]
