"""Groups a head's rows, and fits the classifier that says which groups to search."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from llamahybrid._engine.runner import Floats
from llamahybrid._formats import cluster_file, tensor_data
from llamahybrid._formats.gguf_facts import Tensor
from llamahybrid._tools.training.work import Work

Indices = npt.NDArray[np.int64]
METHODS = ("kmeans", "round-robin")
BYTE_SHARE = 0.11  # of the head, that a search reads
MAX_STATES, CHECK_EVERY = 1 << 16, 8
SKETCH_WIDTH, N_ROUNDS, CHUNK = 256, 8, 4096
N_STEPS, BATCH, LEARNING_RATE, LABEL_TEMPERATURE = 500, 512, 2e-3, 2.0


def fit(head: Tensor, work: Work, size: int, method: str, path: Path) -> dict[str, Any]:
    """Writes the file. Returns its figures, from states that the fit did not see."""
    n_rows, width = head.shape
    count = math.ceil(n_rows / size)
    (states, top_tokens, top_logits), (unseen, unseen_tokens, _) = _states(work)
    work.note(f"Fitting {count:,} clusters to {len(states):,} states.")
    owners = (
        _kmeans(_sketch(head, states), count, size)
        if method == "kmeans"
        else np.arange(n_rows) % count
    )
    members = _members(owners, count, size)
    centroids = np.concatenate(
        [
            tensor_data.values(head, part.ravel()).reshape(*part.shape, width).mean(1)
            for part in _chunks(members, CHUNK // size + 1)
        ]
    )
    biases = np.zeros(count, np.float32)
    if method == "kmeans":
        centroids, biases = _classifier(centroids, states, owners[top_tokens], top_logits)

    row_bytes = tensor_data.row_bytes(head.kind, width)
    fixed_bytes = count * (width * 34 // 32 + 4)  # Q8_0 centroids, and biases
    topk = min(
        count,
        max(1, int((BYTE_SHARE * n_rows * row_bytes - fixed_bytes) // (size * (row_bytes + 4)))),
    )
    cluster_file.save(path, head, centroids, biases, members, topk)
    return {
        "path": str(path),
        "clusters": count,
        "topk": topk,
        "top_token_kept": share_kept(cluster_file.load(path, head), unseen, unseen_tokens[:, 0]),
        "share_of_bytes": (fixed_bytes + topk * size * (row_bytes + 4)) / (n_rows * row_bytes),
    }


def share_kept(clusters: cluster_file.Clusters, states: Floats, tokens: Indices) -> float:
    """How often the search from a state reaches its token."""
    owners = np.empty(clusters.members.max() + 1, np.int64)
    owners[clusters.members] = np.arange(len(clusters.members))[:, None]
    scores = _unit_rms(states) @ tensor_data.values(clusters.centroids).T + clusters.biases
    ranks = (scores > np.take_along_axis(scores, owners[tokens, None], 1)).sum(1)
    return float((ranks < clusters.topk).mean())


def _chunks(array: npt.NDArray[Any], size: int = CHUNK) -> list[npt.NDArray[Any]]:
    return np.split(array, range(size, len(array), size))


def _states(work: Work) -> list[list[npt.NDArray[Any]]]:
    """States, top tokens and their logits: to fit to, and to check with."""
    parts: tuple[list[Any], list[Any]] = [], []
    for number in range(len(work.samples)):
        sample = work.read(number)
        taught = slice(sample.first_taught, None)
        arrays = (
            _unit_rms(sample.final_states[taught].astype(np.float32)),
            sample.top_tokens[taught],
            sample.top_logits[taught],
        )
        parts[number % CHECK_EVERY == 1].append(arrays)
        if sum(len(each[0]) for each in parts[0]) >= MAX_STATES:
            break
    if not parts[1]:
        raise ValueError("the model has written too little in that time: give it more --minutes")
    return [list(map(np.concatenate, zip(*part, strict=True))) for part in parts]


def _unit_rms(states: Floats) -> Floats:
    return np.asarray(states / np.sqrt(np.square(states).mean(1, keepdims=True) + 1e-12))


def _axes(states: Floats) -> tuple[Floats, Floats]:
    """The principal axes of the states, as columns, and the spread along each."""
    variances, axes = np.linalg.eigh(np.cov(states[:: len(states) // 16384 + 1].T))
    return axes.astype(np.float32), np.sqrt(np.maximum(variances, variances.mean() * 1e-3)).astype(
        np.float32
    )


def _sketch(head: Tensor, states: Floats) -> Floats:
    """Short rows, which are close together where the tokens' logits rise and fall together."""
    axes, spread = _axes(states)
    transform = (axes * spread)[:, -SKETCH_WIDTH:]
    rows = np.concatenate(
        [tensor_data.values(head, part) @ transform for part in _chunks(np.arange(head.shape[0]))]
    )
    rows -= rows.mean(0)
    return np.asarray(
        rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-20), np.float32
    )


def _kmeans(rows: Floats, count: int, size: int) -> Indices:
    centres = rows[np.random.default_rng(0).choice(len(rows), count, replace=False)]
    for _ in range(N_ROUNDS):
        owners = _assign(rows, centres, size)
        centres = rows[_members(owners, count, size)].mean(1)
        centres /= np.maximum(np.linalg.norm(centres, axis=1, keepdims=True), 1e-20)
    return owners


def _assign(rows: Floats, centres: Floats, size: int) -> Indices:
    """Each row asks for the nearest cluster with room, which takes its nearest askers."""
    owners, room = np.full(len(rows), -1), np.full(len(centres), size)
    while len(waiting := np.flatnonzero(owners < 0)):
        with_room = np.flatnonzero(room)
        open_centres = centres[with_room].T
        asked = with_room[
            np.concatenate([(rows[part] @ open_centres).argmax(1) for part in _chunks(waiting)])
        ]
        order = np.lexsort((-np.einsum("ij,ij->i", rows[waiting], centres[asked]), asked))
        waiting, asked = waiting[order], asked[order]
        taken = np.arange(len(asked)) - np.searchsorted(asked, asked) < room[asked]
        owners[waiting[taken]] = asked[taken]
        room -= np.bincount(asked[taken], minlength=len(room))
    return owners


def _members(owners: Indices, count: int, size: int) -> Indices:
    """A cluster that is not full repeats its rows."""
    order = np.argsort(owners, kind="stable")
    return np.stack(
        [
            np.resize(rows, size)
            for rows in np.split(order, np.searchsorted(owners[order], range(1, count)))
        ]
    )


def _classifier(
    centroids: Floats, states: Floats, clusters: Indices, logits: Floats
) -> tuple[Floats, Floats]:
    """Softmax regression from the centroids, by Adam, on whitened states."""
    axes, spread = _axes(states)
    mean, whiten = states.mean(0), axes / spread
    weights = (centroids - centroids.mean(0)) @ (axes * spread)
    weights *= 2 / max(float(np.linalg.norm(weights, axis=1).mean()), 1e-20)
    labels = np.exp((logits - logits[:, :1]) / LABEL_TEMPERATURE)
    labels /= labels.sum(1, keepdims=True)
    priors = np.log(np.bincount(clusters.ravel(), labels.ravel(), len(centroids)) + 1)
    weights = np.column_stack([weights, priors]).astype(np.float32)
    moment, square, rng = np.zeros_like(weights), np.zeros_like(weights), np.random.default_rng(0)
    for step in range(1, N_STEPS + 1):
        chosen = rng.integers(len(states), size=BATCH)
        inputs = np.column_stack([(states[chosen] - mean) @ whiten, np.ones(BATCH, np.float32)])
        errors = inputs @ weights.T
        errors = np.exp(errors - errors.max(1, keepdims=True))
        errors /= errors.sum(1, keepdims=True)
        np.subtract.at(errors, (np.arange(BATCH)[:, None], clusters[chosen]), labels[chosen])
        gradient = errors.T @ inputs
        moment += 0.1 * (gradient - moment)
        square += max(0.01, 1 / step) * (gradient * gradient - square)
        weights -= LEARNING_RATE * (1 - step / N_STEPS) * moment / (np.sqrt(square) + 1e-2)
    fitted = weights[:, :-1] @ whiten.T
    return fitted, weights[:, -1] - fitted @ mean
