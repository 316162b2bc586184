"""What `auto` chooses, `link=`, and `python -m lpcoll.bench predict`."""

import json

import numpy as np
import pytest
from harness import run_ranks
from oracle import assert_same_bits, gaussians

import lpcoll
from lpcoll.bench.__main__ import main
from lpcoll.bench._model import FASTEST, Link, Model

PAYLOAD_SHARE = 1448 / 1514  # of an Ethernet frame, under TCP with timestamps


def choice(ranks, ranks_per_host, count, codec="exact", link="10gbit"):
    return Model(ranks, ranks_per_host, count, "auto", False).predict(Link.parse(link), codec)[1]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("200mbit:100ms", (2e8, 0.1)),
        ("2.5Gbit:0.5s", (2.5e9, 0.5)),
        ("64kbit:250us", (64e3, 250e-6)),
        ("1tbit:0ms", (1e12, 0)),
        ("100gbit", (1e11, 20e-6)),
        *[(rate, (1e9, 20e-6)) for rate in ("1Gbit", " 1 GBIT ", "1 Gbit/s", "1Gbits/s", "1Gb/s")],
        ("1Gbps : 10 ms", (1e9, 0.01)),
        ("200 Mbps:1MS\n", (2e8, 0.001)),
    ],
)
def test_links_are_read_and_written(text, expected):
    assert Link.parse(text) == expected
    assert Link.parse(str(Link.parse(text))) == expected


@pytest.mark.parametrize(
    "text",
    ["", "fast", "200", "200mbps", "1gbit:", "1gbit:5", ":5ms", "-1gbit", "1gbit:1ms:1ms", "0gbit"],
)
def test_a_bad_link_is_refused(text):
    with pytest.raises(ValueError, match=r"link .* give"):
        lpcoll.Communicator(link=text)


@pytest.mark.parametrize(
    "text", ["1gbps", "1GBps", "1GB/s", "1 MB/s", "1gb/s", "1 0gbit", "1 G bit"]
)
def test_a_rate_that_may_mean_something_else_is_refused(text):
    with pytest.raises(ValueError, match="never in bytes"):
        Link.parse(text)


@pytest.mark.parametrize("typed", ["RING", " Tree\t", " auto", "AUTO "])
def test_algorithms_are_read_as_people_type_them(typed):
    inputs = np.ones((3, 10), np.float32)
    _, got = lpcoll.simulate(inputs, algorithm=typed, stats=True)
    _, expected = lpcoll.simulate(inputs, algorithm=typed.strip().lower(), stats=True)
    assert got.algorithm == expected.algorithm


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("LPCOLL_LINK", "fast")
    with pytest.raises(ValueError, match="LPCOLL_LINK"):
        lpcoll.Communicator()


def connect(store, rank, size, links):
    try:
        lpcoll.Communicator.from_store(store, rank, size, link=links[rank]).close()
    except lpcoll.MismatchError as error:
        return str(error)
    return "agreed"


def test_ranks_must_declare_the_same_link():
    assert run_ranks(connect, 2, ["1gbit:0.1s", "1000mbit:100ms"]) == ["agreed"] * 2
    for message in run_ranks(connect, 2, ["1gbit:1ms", "200mbit:100ms"]):
        assert "1000mbit:1ms" in message
        assert "200mbit:100ms" in message
    assert all("has none" in message for message in run_ranks(connect, 2, ["25gbit", None]))


def reduce_over(store, rank, size, inputs, links):
    results = []
    for link in links:
        with lpcoll.Communicator.from_store(store, rank, size, link=link) as comm:
            results.append((comm.allreduce(inputs[rank].copy(), codec="int8"), comm.stats()))
    return results


def test_the_link_changes_the_choice_in_real_and_simulated_runs_alike():
    inputs, links = gaussians(4, 4096), ["10mbit:1us", "100gbit:1us"]
    results = run_ranks(reduce_over, 4, inputs, links, hosts=list("abcd"))[0]
    assert [stats.algorithm for _, stats in results] == ["direct", "doubling"]
    for link, (result, _) in zip(links, results, strict=True):
        assert_same_bits(result, lpcoll.simulate(inputs, "int8", hosts=4, link=link))


def choose_in_descendants(store, rank, size, link):
    comm = lpcoll.Communicator.from_store(store, rank, size, link=link)
    choices = []
    for make in (lambda: comm.split(0, -rank), comm.shrink):
        with make() as descendant:
            descendant.allreduce(gaussians(1, 4096)[0], codec="int8")
            choices.append(descendant.stats().algorithm)
    return choices


@pytest.mark.parametrize(
    ("link", "algorithm"), [("10mbit:1us", "direct"), ("100gbit:1us", "doubling")]
)
def test_split_and_shrink_keep_the_link(link, algorithm):
    assert run_ranks(choose_in_descendants, 4, link, hosts=list("abcd")) == [[algorithm] * 2] * 4


def test_a_wide_window_changes_no_bit():
    inputs = gaussians(3, 3_000_000)
    results = run_ranks(reduce_over, 3, inputs, ["1gbit:1us", "1gbit:1s"], hosts=list("abc"))[0]
    (narrow, stats), (wide, wide_stats) = results
    assert stats == wide_stats
    assert_same_bits(narrow, wide)


def test_auto_trades_hops_against_bytes():
    assert choice(8, 1, 2) == "doubling"
    assert choice(8, 1, 1 << 24) == "direct"
    assert choice(8, 1, 2, link="1gbit:100ms") == "direct"  # two hops, not three
    assert choice(32, 8, 1 << 24, "int8") == "hierarchical"


@pytest.mark.parametrize("count", [2, 5000, 1 << 24])
def test_auto_applies_the_codec_on_one_host(count):
    assert choice(4, 4, count, "int8") != "hierarchical"


@pytest.mark.parametrize(("ranks", "ranks_per_host"), [(256, 1), (512, 8), (4096, 1), (4096, 8)])
@pytest.mark.parametrize("link", ["1gbit", "10gbit"])
def test_auto_uses_groups_for_gradients_on_hundreds_of_ranks(ranks, ranks_per_host, link):
    assert choice(ranks, ranks_per_host, 100_000_000, "int8", link) == "hierarchical"


def test_auto_does_not_connect_every_pair_of_a_large_job_to_save_a_hop():
    assert choice(1024, 8, 2, link="200mbit:100ms") != "direct"


@pytest.mark.parametrize(
    ("algorithm", "ranks", "per_host", "arrays_through_a_port", "hops"),
    [
        ("direct", 8, 1, 2 * 7 / 8, 2),
        ("ring", 8, 1, 2 * 7 / 8, 14),
        ("doubling", 8, 1, 3, 3),
        ("tree", 15, 1, 2, 6),
        ("hierarchical", 16, 4, 2 * 3 / 4, 2),
        ("direct", 16, 4, 4 * 2 * 12 / 16, 2),
    ],
)
def test_the_model_has_the_textbook_limits(algorithm, ranks, per_host, arrays_through_a_port, hops):
    count = 1 << 28
    slow = Model(ranks, per_host, count, algorithm, False).predict(Link(1e7, 0), "int8")[0]
    bits = arrays_through_a_port * 8.25 * count
    assert slow == pytest.approx(bits / (1e7 * PAYLOAD_SHARE), rel=0.01)
    far = Model(ranks, per_host, 1024, algorithm, False).predict(Link(1e10, 2), "exact")[0]
    assert far == pytest.approx(hops, rel=0.01)


def test_the_model_knows_that_a_window_cannot_fill_every_link():
    seconds, _ = Model(2, 1, 1 << 30, "direct", False).predict(Link.parse("100gbit:1s"), "exact")
    assert seconds == pytest.approx((4 << 30) / (16 << 20), rel=0.01)


def predict(tmp_path, flags):
    assert main(["predict", *flags.split(), "--json", str(tmp_path / "out.json")]) == 0
    return json.loads((tmp_path / "out.json").read_text())["rows"]


def test_predict_gives_efficiency_and_says_that_it_predicts(tmp_path, capsys):
    flags = "--parameters 250M --step 2s --link 1gbit --ranks 2,4096 --codec exact,int8"
    exact, int8, *many = predict(tmp_path, f"{flags} --plot {tmp_path}/plot.png")
    on_wire = 8 / PAYLOAD_SHARE
    assert exact["efficiency"] == pytest.approx(2 / (2 + on_wire), rel=0.02)
    assert int8["speedup"] == pytest.approx((2 + on_wire) / (2 + on_wire * 8.25 / 32), rel=0.02)
    assert [row["ranks"] for row in many] == [4096, 4096]
    assert "PREDICTED" in capsys.readouterr().out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")

    _, hidden, *_ = predict(tmp_path, f"{flags} --overlap 0.5")
    assert hidden["step_seconds"] == pytest.approx(1 + int8["seconds"])


def test_a_codec_stops_paying_where_predict_says(tmp_path):
    flags = "--parameters 1B --step 1 --ranks 8 --codec adaptive:bits=8 --transport verbs --link"
    limit = predict(tmp_path, f"{flags} 1gbit")[0]["pays_below"]
    assert 1e9 < limit < FASTEST
    below, above = (predict(tmp_path, f"{flags} {f * limit / 1e9:f}gbit")[0] for f in (0.9, 1.1))
    assert below["speedup"] > 1 > above["speedup"]


OVER_VERBS = (
    "--parameters 1B --step 500ms --ranks 8 --transport verbs --codec exact,adaptive:bits=8"
)


def test_threads_make_a_codec_pay_over_verbs(tmp_path):
    _, alone = predict(tmp_path, f"{OVER_VERBS} --link 100gbit")
    exact, pooled = predict(tmp_path, f"{OVER_VERBS} --link 100gbit --threads 16")
    assert (alone["limit"], pooled["limit"]) == ("cores", "link")
    assert alone["speedup"] < 1 < 1.3 < pooled["speedup"]
    on_wire = 2 * 7 / 8 * 32 / 100 / PAYLOAD_SHARE
    assert (
        on_wire < exact["seconds"] < 1.05 * on_wire
    )  # the link never hides all of the cores' time
    assert pooled["seconds"] > exact["seconds"] / 4
    assert pooled["algorithm"] == alone["algorithm"]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_rails_add_up(tmp_path, device):
    striped = predict(tmp_path, f"{OVER_VERBS} --device {device} --link 1gbit --rails 4")
    whole = predict(tmp_path, f"{OVER_VERBS} --device {device} --link 4gbit")
    assert [r["seconds"] for r in striped] == pytest.approx([r["seconds"] for r in whole], rel=0.01)


def test_memory_and_sockets_limit_any_number_of_threads(tmp_path):
    many = f"{OVER_VERBS} --link 400gbit --threads 128"
    assert predict(tmp_path, f"{many} --memory-bandwidth 50GB/s")[1]["limit"] == "memory"
    assert predict(tmp_path, f"{many} --transport tcp")[1]["limit"] == "network thread"


def test_a_memory_bandwidth_in_bits_is_refused(capsys):
    assert main(["predict", *OVER_VERBS.split(), "--memory-bandwidth", "1600Gb/s"]) != 0
    assert "in bytes" in capsys.readouterr().err


def test_float64_takes_the_cores_twice_as_long(tmp_path):
    seconds = [
        predict(tmp_path, f"{OVER_VERBS} --link 1tbit --dtype {dtype}")[1]["seconds"]
        for dtype in ("float32", "float64")
    ]
    assert seconds[1] == pytest.approx(2 * seconds[0], rel=0.05)


def test_bfloat16_halves_only_the_exact_bytes(tmp_path):
    wide = predict(tmp_path, f"{OVER_VERBS} --link 1gbit")
    narrow = predict(tmp_path, f"{OVER_VERBS} --link 1gbit --dtype bf16")
    ratios = [a["seconds"] / b["seconds"] for a, b in zip(wide, narrow, strict=True)]
    assert ratios == pytest.approx([2, 1], rel=0.02)


def predict_on_gpus(tmp_path, flags):
    """Return the rows by their library or codec, and their transport."""
    rows = predict(tmp_path, f"--device cuda --parameters 1B --step 1 {flags}")
    return {
        (row["codec"] if row["library"] == "lpcoll" else row["library"], row["transport"]): row
        for row in rows
    }


def test_on_a_slow_link_gpus_take_as_long_as_their_bytes(tmp_path, capsys):
    flags = f"--link 1gbit --ranks 32 --ranks-per-host 8 --codec int8 --plot {tmp_path}/plot.png"
    rows = predict_on_gpus(tmp_path, flags)
    bits = {
        ("int8", "process_group"): 8.25,
        ("int8", "tcp"): 8.25,
        ("nccl", "tcp"): 32,
        ("nccl-bf16", "tcp"): 16,
    }
    on_wire = {case: 2 * 3 / 4 * each / PAYLOAD_SHARE for case, each in bits.items()}
    assert {case: row["seconds"] for case, row in rows.items()} == pytest.approx(on_wire, rel=0.01)
    ours, *_, float32, bf16 = (1 + seconds for seconds in on_wire.values())
    row = rows["int8", "process_group"]
    assert (row["speedup"], row["speedup_bf16"]) == pytest.approx(
        (float32 / ours, bf16 / ours), rel=0.01
    )

    output = capsys.readouterr().out
    assert "PREDICTED" in output
    assert "No GPU has checked this model" in output
    assert "NVLink 370" in " ".join(output.replace("#", "").split())
    (line,) = (line.split() for line in output.splitlines() if "process_group" in line)
    assert line[-4:-2] == [f"{row['speedup']:.2f}x", f"{row['speedup_bf16']:.2f}x"]
    assert json.loads((tmp_path / "out.json").read_text())["assumed"]["nvlink"] == 370e9


def test_the_process_group_pays_against_bf16_up_to_the_rate_worked_out_by_hand(tmp_path):
    """On two ranks, two passes of the kernels stand against two casts and the bytes saved."""
    flags = "--ranks 2 --transport verbs --codec adaptive:bits=8 --link"
    row = predict_on_gpus(tmp_path, f"{flags} 1gbit")["adaptive:bits=8", "process_group"]
    extra_seconds, saved_bits = 2 * 4 / 250e9 - 2 * 6 / 3000e9, 16 - 8
    assert row["pays_below"] == pytest.approx(saved_bits / extra_seconds / PAYLOAD_SHARE, rel=0.02)
    for factor, wins in ((0.9, True), (1.1, False)):
        rows = predict_on_gpus(tmp_path, f"{flags} {factor * row['pays_below'] / 1e9:f}gbit")
        assert (rows["adaptive:bits=8", "process_group"]["speedup_bf16"] > 1) == wins


def test_a_codec_without_a_kernel_is_predicted_at_the_cpus_pace(tmp_path):
    flags = "--link 400gbit --transport verbs --ranks 2 --codec int8,int8:refine=1"
    rows = predict_on_gpus(tmp_path, flags)
    assert ("int8:refine=1", "process_group") not in rows
    int8, refined = predict(tmp_path, f"--parameters 1B --step 1 {flags}")
    assert rows["int8:refine=1", "verbs"]["seconds"] == pytest.approx(refined["seconds"], rel=0.01)
    assert rows["int8", "verbs"]["seconds"] < int8["seconds"] / 3


def test_within_one_host_no_codec_beats_nccl(tmp_path):
    rows = predict_on_gpus(tmp_path, "--link 1gbit --ranks 8 --ranks-per-host 8 --codec int8")
    assert rows["nccl", "tcp"]["seconds"] == pytest.approx(2 * 7 / 8 * 4e9 / 370e9, rel=0.01)
    for transport in ("process_group", "tcp"):
        assert rows["int8", transport]["speedup"] < 1
        assert rows["int8", transport]["pays_below"] is None


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--parameters lots", "124M"),
        ("--parameters 0", "124M"),
        ("--step 0", "250ms"),
        ("--link 5", "200mbit:100ms"),
        ("--ranks 4097", "2 to 4096"),
        ("--overlap 2", "0 to 1"),
        ("--algorithm nonesuch", "ring"),
        ("--device cuda --algorithm nonesuch", "ring"),
        ("--device tpu", "cuda"),
    ],
)
def test_predict_refuses_bad_flags(flags, advice, capsys):
    assert main(["predict", *f"--parameters 1M --step 1 --link 1gbit {flags}".split()]) == 2
    assert advice in capsys.readouterr().err


def test_predict_needs_a_link_on_one_host(capsys):
    assert main(["predict", "--parameters", "1M", "--step", "1"]) == 2
    assert "--link" in capsys.readouterr().err
