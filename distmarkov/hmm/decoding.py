"""The most probable hidden state of each frame, as a lazy table."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from distmarkov.arrays import Array
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.ensemble.frames import Frames, ReadCost, concatenate_frames
from distmarkov.hmm.forward_backward import Messages, Parameters, ShardedLabels, compute_posteriors
from distmarkov.hmm.shards import Shard, compute_frame_bytes


@dataclass(frozen=True, eq=False)
class DecodedFrames:
    """The `rows` of a shard. With the `messages` at its ends, they do not depend on any other shard."""

    shard: Shard
    parameters: Parameters
    messages: Messages
    rows: range
    width: int = 1
    dtype: np.dtype[Any] = field(default=np.dtype(np.int32))

    def __reduce__(self) -> tuple[Any, ...]:  # omits the cached states
        return DecodedFrames, (self.shard, self.parameters, self.messages, self.rows, self.width)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.width

    @property
    def cost(self) -> ReadCost:
        frames = self.shard.frames
        shard_bytes = frames.shape[0] * compute_frame_bytes(frames, len(self.parameters.initial))
        return replace(frames.cost, frame_bytes=4 * self.width, buffer_bytes=frames.cost.buffer_bytes + shard_bytes)

    @cached_property
    def _states(self) -> Array:
        posteriors = compute_posteriors(*self.shard.load(), self.shard.fold_offsets, self.parameters, self.messages)[1]
        return np.where(posteriors.any(axis=1), posteriors.argmax(axis=1), -1).astype(np.int32)

    def read(self, start: int, stop: int) -> Array:
        rows = self.rows[start:stop]
        return np.repeat(self._states[rows.start : rows.stop, None], self.width, axis=1)

    def slice_rows(self, start: int, stop: int) -> Frames:
        return replace(self, rows=self.rows[start:stop])

    def select_columns(self, columns: Array) -> Frames:
        return replace(self, width=len(columns))


def decode_labels(states: Ensemble, observed_states: Array, lag: int, parameters: Parameters) -> Ensemble:
    """Return the lazy ensemble of the hidden states. Only trajectories that span several shards are read now."""
    one_fold = np.array([0, states.n_frames])
    labels = ShardedLabels(states, observed_states, lag, one_fold, len(parameters.initial), persist=False)
    tables = [
        DecodedFrames(shard, parameters, messages, range(shard.frames.shape[0]))
        for shard, (messages,) in zip(labels.shards, labels.compute_messages([parameters]), strict=True)
    ]
    return replace(states, frames=concatenate_frames(tables), columns=["state"], sites=["state"])
