"""Ingest: against mdtraj, over very many files, and of one file that is larger than the workers' memory."""

import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import count, repeat
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import mdtraj
import numpy as np
from mdtraj.formats import XTCTrajectoryFile

import distmarkov as dm
from benchmarks.harness import ResultRow, compare_with_peer, measure_best_time, monitor_memory
from distmarkov.engine import graph
from distmarkov.features.featurizer import make_featurizer
from distmarkov.features.system import load_system
from distmarkov.sources.discovery.listing import list_files
from distmarkov.sources.ingest import sync_store
from distmarkov.sources.readers import open_reader
from distmarkov.sources.readers.reader import ArrayOptions
from distmarkov.systems.protein import write_demo_protein

_STORE_INDICES = count()


class XtcWriter:
    """Write XTC files of any length at disk speed, by repeating the demo protein's frames with new time stamps."""

    def __init__(self, directory):
        demo = write_demo_protein(directory / "demo")
        self.topology = demo.topology
        self.data = np.fromfile(demo.trajectories[0], np.uint8)
        with XTCTrajectoryFile(str(demo.trajectories[0])) as file:
            self.offsets = np.append(file.offsets, len(self.data))
        self.frame_bytes = len(self.data) / (len(self.offsets) - 1)

    def write_file(self, path, n_frames):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            for start in range(0, n_frames, len(self.offsets) - 1):
                frame_indices = np.arange(start, min(n_frames, start + len(self.offsets) - 1))
                word_offsets = self.offsets[: len(frame_indices)] // 4
                self.data.view(">i4")[word_offsets + 2] = 100 * frame_indices  # the step
                self.data.view(">f4")[word_offsets + 3] = 2 * frame_indices  # the time in ps
                file.write(self.data[: self.offsets[len(frame_indices)]].data)
        return path


def _ingest_into_new_store(directory, sources, topology):
    return dm.ingest(sources, directory / f"store{next(_STORE_INDICES)}", topology)


def _ingest_with_mdtraj(path, topology):
    """Compute torsions with mdtraj in bounded chunks, without periodic images and with precomputed indices."""
    structure = mdtraj.load(topology)
    quartets = np.vstack([compute(structure)[0] for compute in (mdtraj.compute_phi, mdtraj.compute_psi)])
    chunks = mdtraj.iterload(str(path), top=structure.topology, chunk=2000)
    angles = np.vstack([mdtraj.compute_dihedrals(chunk, quartets, periodic=False) for chunk in chunks])
    np.save(path.with_suffix(".npy"), np.hstack([np.cos(angles), np.sin(angles)]))


def benchmark_against_mdtraj(directory, writer, n_frames):
    paths = [writer.write_file(directory / f"long/{index}.xtc", n_frames // 8) for index in range(8)]

    def run_ingest():
        shutil.rmtree(directory / "output", ignore_errors=True)  # the peer also overwrites its previous output
        return dm.ingest(paths, directory / "output", writer.topology)

    def has_equal_features(ens, _):
        # The column order differs.
        expected = np.load(paths[-1].with_suffix(".npy"))
        return np.allclose(np.sort(ens[-1][::97]), np.sort(expected[::97]), atol=1e-4)

    with dm.configure(workers=2), ProcessPoolExecutor(2, get_context("spawn")) as pool:
        warmup_paths = [writer.write_file(directory / f"warmup{index}.xtc", 9) for index in range(4)]
        list(pool.map(_ingest_with_mdtraj, warmup_paths, repeat(writer.topology)))
        label = f"ingest of backbone torsions, {n_frames:,} XTC frames, two cores"
        yield compare_with_peer(
            label,
            run_ingest,
            "mdtraj in two processes",
            lambda: list(pool.map(_ingest_with_mdtraj, paths, repeat(writer.topology))),
            has_equal_features,
            2,
        )


def benchmark_decoding(directory, writer):
    system = load_system(writer.topology)
    (discovered,) = list_files(writer.write_file(directory / "block.xtc", 20_000))
    segment = next(open_reader(discovered.file, "xtc").scan(ArrayOptions())).segment
    blocks = [range(start, start + 1000) for start in range(0, segment.n_frames, 1000)]

    def decode_with_distmarkov():
        reader = open_reader(discovered.file, "xtc")
        return [reader.read(segment, block, system.atoms) for block in blocks]

    def decode_with_mdtraj():
        with XTCTrajectoryFile(discovered.file.path) as file:
            return [file.read(len(block))[0] for block in blocks]

    featurizer = make_featurizer("backbone_torsions", system)
    decode_seconds, decoded = measure_best_time(decode_with_distmarkov)
    peer_seconds, expected = measure_best_time(decode_with_mdtraj)
    assert np.array_equal(decoded[-1][0], expected[-1])
    torsion_seconds = measure_best_time(lambda: [featurizer(*block) for block in decoded])[0]
    yield ResultRow("decoding XTC, one core", f"**{peer_seconds / decode_seconds:.1f}x** mdtraj")
    for name, seconds in (("mdtraj's", peer_seconds), ("distmarkov's", decode_seconds)):
        yield ResultRow(
            f"torsions beside {name} decoding",
            f"{torsion_seconds / seconds:.0%}",
            "under 25%",
            torsion_seconds < seconds / 4,
        )


@contextmanager
def _record_graph_sizes():
    """Yield a list that receives the task count of each executed graph."""
    graph_sizes, execute = [], graph.execute_graph

    def execute_and_record(tasks, *arguments, **keywords):
        values = execute(tasks, *arguments, **keywords)
        graph_sizes.append(len(tasks))
        return values

    with patch.object(graph, "execute_graph", execute_and_record):
        yield graph_sizes


def benchmark_many_files(directory, writer, n_files):
    import resource

    times, limits = {}, resource.getrlimit(resource.RLIMIT_NOFILE)
    for file_count in (n_files // 2, n_files):
        source_directory = directory / f"many{file_count}"
        for index in range(file_count):
            writer.write_file(source_directory / f"RUN{index // 100}/CLONE{index % 100}/frame0.xtc", 10)
        run_ingest = partial(_ingest_into_new_store, directory, source_directory, writer.topology)
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, limits[1]))
        try:
            with _record_graph_sizes() as graph_sizes, monitor_memory() as peaks:
                times[file_count], ens = measure_best_time(run_ingest, 2)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert ens.lengths.tolist() == [10] * file_count
    ratio, max_tasks = times[n_files] / times[n_files // 2], max(graph_sizes)
    measured = f"{times[n_files]:.3g} s, {ratio:.2f}x the time for half as many; "
    measured += f"at most {max_tasks} tasks a graph, under a limit of 128 open files"
    yield ResultRow(
        f"ingest of {n_files:,} files of 10 frames", measured, "linear (under 2.3x)", ratio < 2.3, peaks.driver
    )
    seconds, result = measure_best_time(lambda: sync_store(source_directory, ens.location, writer.topology), 2)
    yield ResultRow(
        "the same again, with nothing new",
        f"{seconds:.3g} s, {result.frames_decoded} frames decoded",
        "no frames",
        not result.changed,
    )


def benchmark_large_file(directory, writer, n_bytes):
    from distributed import Client, LocalCluster

    n_frames = int(n_bytes / writer.frame_bytes)
    path = writer.write_file(directory / "large.xtc", n_frames)
    loopback_options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, memory_limit="1 GB", **loopback_options) as cluster,
        Client(cluster) as client,
    ):
        workers = set(client.nthreads())
        with monitor_memory() as peaks:
            start_time = time.perf_counter()
            ens = _ingest_into_new_store(directory, path, writer.topology)
            seconds = time.perf_counter() - start_time
        has_same_workers = workers == set(client.nthreads())
    period = len(writer.offsets) - 1
    last_row, equivalent_row = n_frames - 1, (n_frames - 1) % period
    assert ens.lengths.tolist() == [n_frames]
    assert np.array_equal(ens.frames.read(last_row, last_row + 1), ens.frames.read(equivalent_row, equivalent_row + 1))
    label = f"ingest of one {n_bytes / 1e9:g} GB XTC ({n_frames:,} frames) by two workers of 1 GB"
    measured = f"{seconds:.3g} s; the larger worker peaks at {peaks.worker / 1e9:.2f} GB"
    return ResultRow(label, measured, "fits", has_same_workers and peaks.worker < 1e9, peaks.driver)


def run_benchmarks(quick):
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        writer = XtcWriter(directory)
        with TemporaryDirectory() as comparison_directory:
            yield from benchmark_against_mdtraj(Path(comparison_directory), writer, 40_000 if quick else 2_000_000)
        yield from benchmark_decoding(directory, writer)
        yield from benchmark_many_files(directory, writer, 200 if quick else 20_000)
        yield benchmark_large_file(directory, writer, 2e7 if quick else 5e9)
