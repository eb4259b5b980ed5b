"""The time and memory of `explain`, beside compositional-explanations 0.0.3.4. Run: make bench.

Each case runs in a process of its own. Our times count building the concepts, thresholding and
upsampling, but not compiling the loops, which happens once for each installation.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import probe_sets
import torch
import torch.nn.functional as F

import compolens as cl


def timed(function, repeats=1):
    """The median seconds, and the last result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return statistics.median(times), result


def explain(activations, concepts, **options):
    return cl.explain(activations, concepts, **{"held_out": 0, "progress": False} | options)


def from_layers(layers, names):
    return cl.Concepts.from_label_maps(list(layers), names, ignore=-1)


def warm_up():
    layers, names, activations = probe_sets.pictures(40, 56, 320, 4)
    masks = {name: (layers == index).any(0) for index, name in enumerate(names[:30])}
    for concepts in (from_layers(layers, names), cl.Concepts.from_masks(masks)):
        explain(activations, concepts, beam=None, held_out=0.2)
    explain(activations[..., 0, 0], cl.Concepts.from_sets([{"a"}] * 40), threshold=0, held_out=0.2)


def peak_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e9 / 1024
    )


def beside_the_peer(peer_units):
    from compositional_explanations import beam, metrics

    layers, names, activations = probe_sets.pictures(2000, 56, 320, 512)
    masks = {name: torch.from_numpy((layers == i).any(0)) for i, name in enumerate(names)}
    options, units = {"length": 3, "beam": 5}, activations.shape[1]
    ours = {
        "from label maps": lambda: explain(activations, from_layers(layers, names), **options),
        "from dense masks": lambda: explain(activations, cl.Concepts.from_masks(masks), **options),
        "with controls": lambda: explain(
            activations, from_layers(layers, names), **options, held_out=0.2
        ),
    }
    results = {name: timed(function, 5) for name, function in ours.items()}
    found = results["from label maps"][1].to_frame()

    # The peer is handed thresholded bitmaps and its table of disjoint concepts, and a warm cache.
    flat = [mask.flatten(1) for mask in masks.values()]
    members = from_layers(layers, names)._atoms.members.astype(np.int64)
    disjoint = torch.from_numpy((members.T @ members).toarray() == 0)
    times, gaps = [], []
    with tempfile.TemporaryDirectory() as cache:
        for unit in [0, *range(0, units, units // peer_units)]:
            raw = activations[:, unit : unit + 1]
            large = F.interpolate(raw, (56, 56), mode="bilinear", align_corners=False)
            bitmaps = (large > torch.quantile(raw, 0.995)).flatten(1)
            arguments = {"bitmaps": bitmaps, "masks": flat, "disjoint_info": disjoint}
            arguments |= {"length": 3, "beam_size": 5, "device": "cpu", "cache_dir": cache}
            seconds, formula = timed(lambda a=arguments: beam.compute_beam_explanations(**a))
            theirs = metrics.compute_iou_from_masks(formula=formula, masks=flat, bitmaps=bitmaps)
            ours_text = cl.Formula.parse(found["formula"][unit])
            mine = ours_text.evaluate(from_layers(layers, names)).flatten(1)
            times.append(seconds)
            gaps.append(float((mine & bitmaps).sum() / (mine | bitmaps).sum()) - float(theirs))
    peer, gaps = statistics.median(times[1:]), np.array(gaps[1:])
    print(f"\n2,000 images of 56 x 56, 320 concepts ({members.shape[0]} atoms), length 3, beam 5")
    print(f"  peer: {peer:.2f} s a unit ({min(times[1:]):.2f}-{max(times[1:]):.2f})")
    for name, (seconds, _) in results.items():
        rate = f"{1000 * seconds / units:.2f} ms a unit, {peer * units / seconds:.0f}x"
        print(f"  compolens, {name}: {seconds:.2f} s for {units} units, {rate}")
    higher, lower = (gaps > 1e-6).sum(), (gaps < -1e-6).sum()
    print(f"  of {len(gaps)} units, our IoU is higher on {higher} and lower on {lower}")
    seconds, exact = timed(lambda: explain(activations, from_layers(layers, names), beam=None))
    better = (exact.to_frame()["iou"] > found["iou"]).mean()
    print(f"  exact search: {1000 * seconds / units:.1f} ms a unit; beats the beam on {better:.0%}")


def write_broden_size(folder):
    layers, _, activations = probe_sets.pictures(22_000, 112, 1100, 512)
    np.save(f"{folder}/layers", layers)
    np.save(f"{folder}/activations", activations.numpy())


class OnDisk:
    """Rows of a .npy file, read without keeping its pages."""

    def __init__(self, file, *index):
        self.file, self.index = file, index
        self.shape = np.load(file, "r")[index].shape

    def __len__(self):
        return self.shape[0]

    def __getitem__(self, rows):
        return np.array(np.load(self.file, "r")[self.index][rows])


def search_broden_size(folder):
    names = [f"c{index}" for index in range(1100)]
    layers = [OnDisk(f"{folder}/layers.npy", layer) for layer in range(4)]
    activations, options = OnDisk(f"{folder}/activations.npy"), {"length": 10, "beam": 10}
    building, concepts = timed(lambda: from_layers(layers, names))
    atoms = concepts._atoms.members.shape[0]
    print(f"\n22,000 images of 112 x 112, 1,100 concepts ({atoms} atoms), length 10, beam 10")
    print(f"  building the concepts: {building:.1f} s")
    with_and_without_controls(activations, concepts, **options)


def sentence_pairs():
    texts, activations = probe_sets.sentence_pairs(10_000, 2000, 1024)
    building, concepts = timed(lambda: cl.Concepts.from_pairs(texts))
    sizes = f"{len(concepts.names)} concepts ({concepts._atoms.members.shape[0]} atoms)"
    print(f"\n10,000 sentence pairs, {sizes}, length 5, beam 10")
    print(f"  building the concepts: {building:.1f} s")
    with_and_without_controls(activations, concepts, length=5, threshold=0)


def with_and_without_controls(activations, concepts, **options):
    for label, share in (("search", 0), ("with controls", 0.2)):
        seconds, found = timed(
            lambda s=share: explain(activations, concepts, **options, held_out=s)
        )
        print(f"  {label}: {seconds:.1f} s, peak {peak_gigabytes():.2f} GB in all; {found!r}")


def warmed(case, *arguments):
    warm_up()
    case(*arguments)
    sys.stdout.flush()


def in_own_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(warmed, *arguments).result()


CASES = ("peer", "broden", "pairs")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--peer-units", type=int, default=16, help="units that the peer explains")
    options = parser.parse_args()
    print(f"{torch.get_num_threads()} threads, {torch.__version__=}", flush=True)
    if "peer" in options.cases:
        in_own_process(beside_the_peer, options.peer_units)
    if "broden" in options.cases:
        # The 4.4 GB of input waits on disk, as it would in use, so that the peak is our own.
        with tempfile.TemporaryDirectory() as folder:
            in_own_process(write_broden_size, folder)
            in_own_process(search_broden_size, folder)
    if "pairs" in options.cases:
        in_own_process(sentence_pairs)


if __name__ == "__main__":
    main()
