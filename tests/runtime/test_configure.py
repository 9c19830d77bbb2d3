"""`runtime.configure`: a live runtime with other settings is the runtime that has had them."""

import gc
import itertools
import threading
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import overlap
from overlap.a2a import collective
from overlap.config import CHANGEABLE, RuntimeConfig
from overlap.cuda import Plan, Stream, driver
from overlap.errors import ConfigError, InputError
from overlap.runtime import connection
from overlap.runtime.runtime import reconnect
from overlap.sm_partition import Lanes, Partition, green, partition
from tests.cases import Case, assert_matches, build, forward
from tests.driver_stub import stubbed_driver
from tests.integrations.loops import batches, make, square
from tests.integrations.models import gradients
from tests.ranks import new_runtime
from tests.runtime.test_host_cost import HOST, step_of

CHANGES = [
    {"chunks": 2, "comm_sms": 4, "bytes_in_flight": 2**14},
    {"schedule": "serial", "dispatch_dtype": "fp8"},
    {"schedule": "chunked", "partition": "cap", "expert_grads": "sum", "gemm_tile": 128},
    {"schedule": "paired", "chunks": "auto", "comm_sms": "auto", "confine_dense": True},
]


def train(model, runtime):
    model.zero_grad()
    torch.manual_seed(1)
    overlap.forward_backward(model, lambda x: square(model, x), batches(runtime, (9, 30)))
    return gradients(model)


def same_bits_as_from_the_start(settings, changes=CHANGES):
    with new_runtime(**settings) as runtime:
        model = make(runtime, layers=1)
        for change in changes:
            train(model, runtime)
            runtime.configure(**change)
            assert runtime.config.model_dump().items() >= change.items()
            with overlap.Runtime(**runtime.config.model_dump()) as fresh:
                want = train(make(fresh, layers=1), fresh)
                torch.testing.assert_close(train(model, runtime), want, rtol=0, atol=0)
                assert str(runtime) == str(fresh)


@pytest.mark.quick(settings="host")
def test_the_bits_are_those_of_a_new_runtime(on_ranks):
    on_ranks(2, same_bits_as_from_the_start)


def over_two_hops(settings):
    same_bits_as_from_the_start({**settings, "ranks_per_node": 2}, CHANGES[:1])


@pytest.mark.quick(settings="host")
def test_the_same_over_two_hops(on_ranks):
    on_ranks(4, over_two_hops)


@pytest.mark.parametrize(
    "change",
    [
        {"comm_sms": 4},
        {"chunks": 2},
        {"schedule": "serial"},
        {"bytes_in_flight": 2**12},
        {"gemm_tile": 128},
        {"capacity_factor": 2},
    ],
    ids=str,
)
def test_the_gpu_gets_the_launches_of_a_new_runtime(stub, change):
    launch, seen = stub.cuLaunchKernel, []

    def note(function, blocks, *rest):
        launch(function, blocks, *rest)
        _, stream, arguments = stub.log[-1]
        capacity = getattr(arguments, "capacity", None)
        seen.append((stub._sources[function.value], stream, blocks, rest[5], capacity))

    def launches(runtime):
        seen.clear()
        step_of(runtime, 16384)()
        return list(seen)

    stub.cuLaunchKernel = note
    with new_runtime(device="cpu", **HOST, **change) as fresh:
        want = launches(fresh)
    with new_runtime(device="cpu", **HOST) as runtime:
        before, settings = launches(runtime), runtime.config.model_dump()
        runtime.configure(**change)
        assert launches(runtime) == want != before
        runtime.configure(**settings)
        lowered = runtime.engine.programs.misses
        assert launches(runtime) == before and runtime.engine.programs.misses == lowered > 0


def test_a_link_gets_its_new_rate():
    with new_runtime(device="cpu", mirror=2, link_gb_s=1) as runtime:
        layer, x, slept = overlap.MoE(8, 8, 4, 2, runtime), torch.randn(64, 8), []
        for rate in (1, 0.25, None, 1):
            runtime.configure(link_gb_s=rate)
            with (
                mock.patch("overlap.a2a.throttle.time", **{"monotonic.return_value": 0}) as clock,
                mock.patch("overlap.a2a.ops.reference.time", clock),
            ):
                layer(x)
            slept.append(sum(call.args[0] for call in clock.sleep.call_args_list))
    assert slept[0] > 0 and slept == pytest.approx([slept[0], 4 * slept[0], 0, slept[0]])


def refusals(settings):
    with new_runtime(**settings) as runtime:
        before, case, rank = runtime.config, Case().on(runtime), runtime.rank
        for changes, message in [
            ({"chunks": 2, "ep_size": 1}, "ep_size: cannot change in a live runtime"),
            ({"chunk": 2}, "chunk: unknown key; did you mean chunks"),
            ({"chunks": rank}, "chunks: must be greater"),
            ({"chunks": 1 + rank}, "the ranks disagree on chunks: 1 on rank 0, 2 on rank 1"),
            ({"link_gb_s": 5}, "only a mirror's link can be slowed"),
        ]:
            with pytest.raises(ConfigError, match=message):
                runtime.configure(**changes)
            assert runtime.config == before
        backward = forward(case, build(case, runtime))
        runtime.configure(**before.keywords(chunks=1, schedule="serial"))
        assert_matches(backward(), case, runtime)


@pytest.mark.quick(settings="peer")
def test_all_ranks_refuse_together_and_a_call_may_straddle_a_change(on_ranks):
    on_ranks(2, refusals)


def test_every_other_key_is_refused_by_name():
    others = {"transport": "peer", "ep_size": 1, "pp_size": 1, "ranks_per_node": 1, "mirror": 2}
    others |= {"kernels": "torch", "timeout": 5, "device": "cuda", "network": "kernels"}
    others |= {"spare_experts": 1, "mirror_rank": 1}
    assert {*others, *CHANGEABLE} == RuntimeConfig.model_fields.keys()
    assert all(f"`{key}`" in overlap.Runtime.configure.__doc__ for key in CHANGEABLE)
    with overlap.Runtime(device="cpu", mirror=4) as runtime:
        for key, value in others.items():
            with pytest.raises(ConfigError, match=f"^{key}: cannot change"):
                runtime.configure(**{key: value})
    with pytest.raises(overlap.OverlapError, match="closed"):
        runtime.configure(chunks=2)


def test_not_inside_a_pair():
    with new_runtime(device="cpu", mirror=2) as runtime:
        layer = overlap.MoE(8, 8, 4, 2, runtime)

        def loss(x):
            runtime.configure(chunks=2)
            return layer(x).sum()

        with pytest.raises(InputError, match="between steps"):
            overlap.forward_backward(layer, loss, torch.ones(2, 4, 8))


def test_rows_from_before_a_reconnection_are_not_read():
    with new_runtime(device="cpu", mirror=2, transport="peer") as runtime:
        case = Case(tokens=(8,)).on(runtime)
        layer = build(case, runtime)
        backward = forward(case, layer)
        reconnect(runtime)
        with pytest.raises(InputError, match="Run its forward pass again"):
            backward()
        assert_matches(forward(case, layer)(), case, runtime)


def hundred_settings():
    grid = itertools.product((1, 2, 3, 4, 5), ("green", "cap"), (4, 7, 8, 20, 32), (None, 2**15))
    keys = ("chunks", "partition", "comm_sms", "bytes_in_flight")
    return [dict(zip(keys, values, strict=True)) for values in grid]


@pytest.fixture
def stub(monkeypatch):
    """The stubbed driver, with a GPU's real `Partition`. It notes the `streams` made for that."""
    made, cpu, gpu, divide = [], torch.device("cpu"), mock.Mock(type="cuda"), Partition.divide

    def queue(*_, **__):
        made.append(SimpleNamespace(cuda_stream=2 + len(made), synchronize=lambda: None))
        return made[-1]

    def split(_, groups, sms):
        comm, rest = (SimpleNamespace(sm=SimpleNamespace(smCount=n)) for n in (sms, 132 - sms))
        return [comm], rest

    def streams(_, resources, count):
        return [Stream(cpu, queue(), resources[0].sm.smCount) for _ in range(count)]

    on_cpu = SimpleNamespace(
        zeros=lambda size, dtype, device: torch.zeros(size, dtype=dtype),
        uint8=torch.uint8,
        cuda=SimpleNamespace(Stream=queue),
    )
    monkeypatch.setattr(partition, "torch", on_cpu)
    monkeypatch.setattr(partition, "Stream", lambda _, *rest: Stream(cpu, *rest))
    monkeypatch.setattr(connection, "Partition", lambda _, *a, **k: Partition(gpu, *a, **k))
    for name, fake in {"split": split, "streams": streams, "obstacle": lambda: None}.items():
        monkeypatch.setattr(green, name, fake)
    with stubbed_driver() as stub, mock.patch.object(Partition, "divide", divide):
        stub.streams = made
        yield stub


def test_a_hundred_changes_leak_no_streams_plans_or_threads(stub):
    plans, make_plan = weakref.WeakSet(), Plan.__init__

    def counted(plan, device):
        plans.add(plan)
        make_plan(plan, device)

    with new_runtime(device="cpu", **HOST) as runtime, mock.patch.object(Plan, "__init__", counted):
        step, threads, held = step_of(runtime), threading.active_count(), []
        for number, settings in enumerate(hundred_settings(), 1):
            runtime.configure(**settings)
            step()
            granted = settings["comm_sms"] + settings["comm_sms"] % 2
            lanes = runtime.partition
            assert (lanes.comm_sms, lanes.compute_sms) == (granted, 132 - granted)
            if number in (20, 100):
                gc.collect()
                held.append(len(plans))
        # Six plain streams, and six for each green budget. A plan counts for each new cut.
        assert len(stub.streams) == 6 + 4 * 6 and held[1] <= held[0] + 4
        assert threading.active_count() <= threads

        before = runtime.config, runtime.partition.lanes
        with pytest.raises(ConfigError, match="from 1 to 130"):
            runtime.configure(comm_sms=131, chunks=1)
        assert (runtime.config, runtime.partition.lanes) == before


def test_auto_comes_back_to_the_budget_that_it_had_settled(stub):
    with overlap.Runtime(device="cpu", **HOST) as runtime:
        step_of(runtime)()
        settled = runtime.partition.comm_sms
        runtime.configure(comm_sms=24)
        runtime.configure(comm_sms="auto")
        assert runtime.partition.comm_sms == settled < 20


def test_two_hops_keep_their_least_budget(stub):
    lanes = connection.Partition(None, "green", 8, two_hops=True)
    with pytest.raises(ConfigError, match="at least 4 for two hops"):
        lanes.prepare("green", 2)


def test_nccl_gets_one_communicator_for_each_number_of_blocks():
    cpu, group = torch.device("cpu"), mock.Mock(members=[0, 1], rank=0)
    with mock.patch.object(collective, "Network", lambda *made: mock.Mock(sms=made[2])):
        transport, seen = collective.CollectiveTransport(None, cpu, group, None, 20), []
        for sms in (4, 24, 6, 8):
            transport.configure(RuntimeConfig(), Lanes.of(*[Stream(cpu, sms=sms)] * 5))
            seen.append(transport.network)
    assert [network.sms for network in seen] == [4, 20, 4, 8]
    transport.close()
    assert [network.close.call_count for network in seen] == [1] * 4


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["peer", "host"])
def test_a_hundred_changes_on_a_gpu(transport):
    case = Case(tokens=(2048,), hidden=512, intermediate=128, experts=8, dtype=torch.bfloat16)
    with new_runtime(mirror=4, transport=transport) as runtime:
        layer, held = build(case, runtime), []
        for _ in range(2):
            with mock.patch.object(driver, "call", wraps=driver.call) as calls:
                for number, settings in enumerate(hundred_settings()):
                    runtime.configure(**settings, link_gb_s=(None, 160, 50)[number % 3])
                    layer.zero_grad()
                    assert_matches(forward(case, layer)(), case, runtime)
                    used = runtime.partition.sms_used()
                    if settings["partition"] == "green":
                        assert 0 < len(used["comm"]) <= runtime.partition.comm_sms
                        assert not used["comm"] & used["compute"]
            gc.collect()
            held.append((torch.cuda.memory_allocated(), -torch.cuda.mem_get_info()[0]))
        assert not [call for call in calls.call_args_list if "Green" in call.args[0]]
        assert all(after - before <= 2**22 for before, after in zip(*held, strict=True))
