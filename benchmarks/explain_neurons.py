"""The time and memory of `explain`, beside compositional-explanations 0.0.3.4. Run: make bench.

Each case runs in a process of its own. Our times count building the concepts, thresholding and
upsampling. A cold time is that of the first call after an install, with nothing compiled yet.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np
import probe_sets
import psutil
import torch
import torch.nn.functional as F
from measure import DEVICE, ON_GPU, in_own_process, peak_bytes, table, timed

import compolens as cl

PEER_GB = 22  # on a CPU, the peer's temporaries fragment the heap up to about this size
SCENES = {"float maps of 7 x 7": probe_sets.pictures, "bool units": probe_sets.rectangles}


def explain(activations, concepts, **options):
    paper = {"held_out": 0, "xor": False, "progress": False}
    return cl.explain(activations, concepts, **paper | options)


def from_layers(layers, names):
    return cl.Concepts.from_label_maps(list(layers), names, ignore=-1)


def warm_up():
    os.environ["COMPOLENS_SEARCH"] = "" if ON_GPU else "numba"
    layers, names, activations = probe_sets.pictures(100, 56, 320, 4)
    masks = {name: (layers == index).any(0) for index, name in enumerate(names[:30])}
    for concepts in (from_layers(layers, names), cl.Concepts.from_masks(masks)):
        explain(activations, concepts, beam=None, held_out=0.2)
    explain(activations[..., 0, 0], cl.Concepts.from_sets([{"a"}] * 100), threshold=0, held_out=0.2)


def scenes(kind):
    layers, names, activations = SCENES[kind](2000, 56, 320, 512)
    masks = {name: torch.from_numpy((layers == i).any(0)) for i, name in enumerate(names)}
    return layers, names, masks, activations


def cold(function, *arguments):
    with tempfile.TemporaryDirectory() as os.environ["NUMBA_CACHE_DIR"]:
        seconds = in_own_process(function, *arguments)
    del os.environ["NUMBA_CACHE_DIR"]
    return seconds


def from_dense_masks(kind):
    *_, masks, activations = scenes(kind)
    return timed(lambda: explain(activations, cl.Concepts.from_masks(masks), length=3, beam=5))[0]


def small_call(images, units, concepts):
    layers, names, activations = probe_sets.pictures(images, 56, 100, units)
    masks = {names[index]: (layers == index).any(0) for index in range(concepts)}
    return timed(lambda: cl.explain(activations, cl.Concepts.from_masks(masks), progress=False))[0]


def first_calls():
    code = "import time; t = time.perf_counter(); import torch; print(time.perf_counter() - t)"
    imports = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3)]
    rows = [("import torch", imports)]
    for sizes in ((200, 16, 20), (1000, 32, 100)):
        name = "{:,} images, {} units, {} concepts".format(*sizes)
        rows.append((name, [cold(small_call, *sizes) for _ in range(3)]))
    medians = [(name, statistics.median(times)) for name, times in rows]
    table("A small first call, cold", ("Call", "Seconds"), medians)


def beside_the_peer(kind, peer_units, cold_seconds):
    from compositional_explanations import beam, metrics

    layers, names, masks, activations = scenes(kind)
    activations = activations.to(DEVICE)
    options, units = {"length": 3, "beam": 5}, activations.shape[1]
    ours = {
        "from label maps": lambda: explain(activations, from_layers(layers, names), **options),
        "from dense masks": lambda: explain(activations, cl.Concepts.from_masks(masks), **options),
        "with controls": lambda: explain(
            activations, from_layers(layers, names), **options, held_out=0.2, xor=True
        ),
    }
    results = {name: timed(function, 3) for name, function in ours.items()}
    results["from dense masks, cold"] = cold_seconds, None
    found = results["from label maps"][1].to_frame()

    # The peer is handed thresholded bitmaps and its table of disjoint concepts, and a warm cache.
    flat = [mask.flatten(1).to(DEVICE) for mask in masks.values()]
    members = from_layers(layers, names)._atoms.members.astype(np.int64)
    disjoint = torch.from_numpy((members.T @ members).toarray() == 0).to(DEVICE)
    times, gaps = [], []
    with tempfile.TemporaryDirectory() as cache:
        for unit in [0, *range(0, units, units // peer_units)]:
            raw = activations[:, unit : unit + 1]
            if raw.is_floating_point():
                raw = F.interpolate(raw, (56, 56), mode="bilinear") > torch.quantile(raw, 0.995)
            bitmaps = raw.flatten(1)
            arguments = {"bitmaps": bitmaps, "masks": flat, "disjoint_info": disjoint}
            arguments |= {"length": 3, "beam_size": 5, "device": DEVICE, "cache_dir": cache}
            seconds, formula = timed(lambda a=arguments: beam.compute_beam_explanations(**a))
            theirs = metrics.compute_iou_from_masks(formula=formula, masks=flat, bitmaps=bitmaps)
            ours_text = cl.Formula.parse(found["formula"][unit])
            mine = ours_text.evaluate(from_layers(layers, names)).flatten(1).to(DEVICE)
            times.append(seconds)
            gaps.append(float((mine & bitmaps).sum() / (mine | bitmaps).sum()) - float(theirs))
    peer, gaps = statistics.median(times[1:]), np.array(gaps[1:])
    results["exact"] = timed(lambda: explain(activations, from_layers(layers, names), beam=None))
    rows = [("compositional-explanations", f"{1000 * peer:,.0f}", "1x")]
    for name, (seconds, _) in results.items():
        rows.append((name, 1000 * seconds / units, f"{peer * units / seconds:,.0f}x"))
    title = f"Explaining a unit, {kind}: 2,000 images of 56 x 56, 320 concepts, length 3, beam 5"
    table(title, ("Search", "ms a unit", "Against the peer"), rows)
    higher, lower = (gaps > 1e-6).sum(), (gaps < -1e-6).sum()
    better = (results["exact"][1].to_frame()["iou"] > found["iou"]).mean()
    print(f"\nOf {len(gaps)} units, our IoU is higher on {higher} and lower on {lower}.")
    print(f"The largest difference is {np.abs(gaps).max():.2g}.")
    print(f"The exact search beats the beam on {better:.0%} of all units.")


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
    title = "512 units, 22,000 images of 112 x 112, 1,100 concepts, length 10"
    with_and_without_controls(title, activations, lambda: from_layers(layers, names), **options)


def sentence_pairs():
    texts, activations = probe_sets.sentence_pairs(10_000, 2000, 1024)
    title = "1,024 units, 10,000 sentence pairs, 4,000 concepts, length 5"
    build = partial(cl.Concepts.from_pairs, texts)
    with_and_without_controls(title, activations, build, length=5, threshold=0)


def with_and_without_controls(title, activations, build, **options):
    building, concepts = timed(build)
    search = partial(explain, activations, concepts, **options)
    seconds = [timed(partial(search, held_out=share))[0] for share in (0, 0.2)]
    columns = ("Concepts, s", "Search, s", "With controls, s", "Peak GB of the host")
    table(title, columns, [(building, *seconds, peak_bytes(on_gpu=False) / 1e9)])


def warmed(case, *arguments):
    warm_up()
    case(*arguments)
    sys.stdout.flush()


CASES = ("first", "peer", "broden", "pairs")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--peer-units", type=int, default=4, help="units that the peer explains")
    options = parser.parse_args()
    if "first" in options.cases:
        first_calls()
    for kind in SCENES if "peer" in options.cases else ():
        if ON_GPU or psutil.virtual_memory().available > PEER_GB * 1e9:
            in_own_process(
                warmed, beside_the_peer, kind, options.peer_units, cold(from_dense_masks, kind)
            )
        else:
            print(f"\nLeft out: the peer's search, which needs {PEER_GB} GB of memory.", flush=True)
    if "broden" in options.cases:
        # The 4.4 GB of input waits on disk, as it would in use, so that the peak is our own.
        with tempfile.TemporaryDirectory() as folder:
            in_own_process(warmed, write_broden_size, folder)
            in_own_process(warmed, search_broden_size, folder)
    if "pairs" in options.cases:
        in_own_process(warmed, sentence_pairs)


if __name__ == "__main__":
    main()
