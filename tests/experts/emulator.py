"""Plain PyTorch that does what `sort`, `gemm`, `biases` and `sum_picks` are told, on host memory.

It reads the launches' own arguments, so it checks the passes' addresses, sizes and order without a
GPU. It says nothing about those kernels themselves. Triton's kernels do run, in its interpreter.
"""

import ctypes
from contextlib import contextmanager
from unittest import mock

import torch

from overlap.cuda import ELEMENTS, TritonSource, arguments
from overlap.experts import Activation
from tests.driver_stub import Driver, stubbed_driver

HALF = torch.bfloat16
DTYPES = {name: dtype for dtype, name in ELEMENTS.items()}


def memory(address, *shape, dtype=HALF):
    size = torch.Size(shape).numel() * dtype.itemsize
    if not size:
        return torch.empty(shape, dtype=dtype)
    assert address, "a kernel was given a null pointer"
    return torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=dtype).view(shape)


def words(address, *shape):
    return memory(address, *shape, dtype=torch.int32)


def floats(address, *shape):
    return memory(address, *shape, dtype=torch.float32)


def encode(numbers):
    assert numbers[0] % 16 == numbers[4] % 16 == numbers[5] % 16 == 0, "the TMA refuses it"
    return bytes((ctypes.c_uint64 * 16)(*numbers))


def mapped(field):
    """What a tensor map describes, as [z, y, x]."""
    address, x, y, z, row, matrix = (ctypes.c_uint64 * 16).from_buffer_copy(field)[:6]
    flat = memory(address, ((z - 1) * matrix + (y - 1) * row) // 2 + x)
    return flat.as_strided((z, y, x), (matrix // 2, row // 2, 1))


def row_at(own, received, tokens, row, width, dtype=HALF):
    start, index = (own, row) if row < tokens else (received, row - tokens)
    return memory(start + index * width * dtype.itemsize, width, dtype=dtype)


def rows_of(chunk):
    ends = [words(at, 1).item() if at else 0 for at in (chunk.first_received, chunk.end_received)]
    received = (chunk.tokens + row for row in range(*ends))
    return [*range(chunk.first_token, chunk.end_token), *received]


def offsets_of(args, defines):
    """[chunks, experts + 1] of the launch's bank."""
    stride = args.experts + 1 + defines.get("BESIDE", 0)
    return [
        words(args.offsets + 4 * stride * c, args.experts + 1).tolist() for c in range(args.chunks)
    ]


def sort(args, _):
    if not args.placing:
        return
    routing, found = args.routing, []
    tokens, top_k, experts = routing.chunk.tokens, routing.top_k, routing.experts
    for row in rows_of(routing.chunk):
        kind, first = (torch.int64, routing.first_expert) if row < tokens else (torch.int32, 0)
        ids = row_at(routing.own_ids, routing.received_ids, tokens, row, top_k, kind) - first
        words(args.place_of + 4 * row * top_k, top_k).fill_(-1)
        found += [(e, row, at) for at, e in enumerate(ids.tolist()) if 0 <= e < experts]
    offsets = words(args.offsets, args.number + 1, experts + 1)
    start = int(offsets[-2, -1]) if args.number else 0
    offsets[-1] = torch.tensor([start + sum(f[0] < e for f in found) for e in range(experts + 1)])
    for place, (_, row, at) in enumerate(sorted(found, key=lambda pick: pick[0])):
        words(args.place_of + 4 * row * top_k, top_k)[at] = place
        words(args.row_of, args.picks)[start + place] = row
        weights = row_at(*routing.weights, tokens, row, top_k, torch.float32)
        floats(args.weight_of, args.picks)[start + place] = weights[at]


def gathered(args, picks, width, may_be_in_order):
    assert args.row_bytes == 2 * width and (args.row_of or may_be_in_order)
    rows = [words(args.row_of + 4 * pick, 1).item() if args.row_of else pick for pick in picks]
    found = [row_at(args.own, args.received, args.tokens, row, width) for row in rows]
    return torch.stack(found).float() if found else torch.zeros(0, width)


def over_picks(args, product, lora, offsets):
    for expert in range(args.experts):
        picks = [pick for chunk in offsets for pick in range(*chunk[expert : expert + 2])]
        windows = mapped(args.b)  # the last row of window p + 1 is pick p
        total = gathered(args, picks, args.m, lora).T @ windows[1:, -1][picks].float()
        total = total.T if product == "UpGrad" else total
        out = mapped(args.c)[expert]
        assert out.shape == total.shape
        (out.add_ if args.adds else out.copy_)((total * args.scale).to(out.dtype))


def activation_in(defines):
    fields = {}
    for name, usual in Activation()._asdict().items():
        given = defines.get(name.upper(), usual)
        fields[name] = type(usual)(given if name == "function" else float(given))
    return Activation(**fields)


def gemm(args, defines):
    product, lora, n = defines["PRODUCT"], defines["LORA"], args.n
    activation = activation_in(defines)
    outputs = (1 + activation.gated) * n
    offsets = offsets_of(args, defines)
    if product in ("UpGrad", "DownGrad"):
        return over_picks(args, product, lora, offsets)

    def times(rows, field, expert):
        matrix = mapped(field)[expert].float()
        along_k = (product in ("Up", "Down", "Shrink")) != ("TRANSPOSED" in defines)
        return rows.float() @ (matrix.T if along_k else matrix)

    for expert in range(args.experts):
        first, end = offsets[0][expert : expert + 2]
        if product in ("Down", "InputGrad"):
            rows = mapped(args.a)[0, first:end]
        else:
            rows = gathered(args, range(first, end), args.k, False)
        assert rows.shape[1] == args.k
        total = times(rows, args.b, expert)
        if lora:
            assert mapped(args.shrunk).shape[2] == args.rank
            total += times(mapped(args.shrunk)[0, first:end], args.factor, expert)
        total, weight = total.to(HALF).float(), floats(args.weight_of, end)[first:, None]
        assert total.shape[1] == (outputs if product == "Up" else n)
        if "BIAS" in defines:
            bias = memory(args.bias, args.experts, total.shape[1])[expert]
            total = (total + bias * (1 if product == "Up" else weight)).to(HALF).float()
        if product == "Up":
            memory(args.activation, end, n)[first:] = activation.weighted(total, weight)
        if product == "GateGrad":
            before = memory(args.preactivation, end, outputs)[first:].float()
            leaves = [one.clone().requires_grad_() for one in (before, weight)]
            with torch.enable_grad():
                weighted = activation.weighted(*leaves)
            dots = floats(args.dots, end, -(-n // 128))[first:].zero_()
            total, dots[:, :1] = torch.autograd.grad(weighted, leaves, total)
            if args.activation:
                memory(args.activation, end, n)[first:] = weighted.detach()
        origin = int(words(args.offsets - 4 * defines.get("BEFORE", 0), 1)) * args.out_of_chunk
        memory(args.out, end - origin, total.shape[1])[first - origin :] = total
    return None


def biases(args, defines):
    dtype = DTYPES[defines["ELEMENT"]]
    offsets = offsets_of(args, defines)
    for expert in range(args.experts):
        total = torch.zeros(args.width)
        for pick in (pick for chunk in offsets for pick in range(*chunk[expert : expert + 2])):
            if args.row_of:
                number = int(words(args.row_of, pick + 1)[pick])
                row = row_at(*args.rows, args.tokens, number, args.width, dtype)
            else:
                row = memory(args.rows[0], pick + 1, args.width, dtype=dtype)[pick]
            if defines["JOB"] == "Dots":
                bias = memory(args.bias, args.experts, args.width, dtype=dtype)[expert]
                floats(args.dots, pick + 1, args.parts)[pick, 0] += row.float() @ bias.float()
            total += row.float() * (floats(args.weight_of, pick + 1)[pick] if args.weight_of else 1)
        if defines["JOB"] == "Sums":
            memory(args.out, args.experts, args.width, dtype=dtype)[expert] = total * args.scale


def sum_picks(args, defines):
    dtype = DTYPES[defines["ELEMENT"]]
    tokens, top_k, width = args.chunk.tokens, args.top_k, args.row_bytes // 2
    for row in rows_of(args.chunk):
        total, dots = torch.zeros(width), torch.zeros(top_k)
        for at, place in enumerate(words(args.place_of + 4 * row * top_k, top_k).tolist()):
            if place >= 0:
                total += memory(args.results, place + 1, width, dtype=dtype)[place]
            if place >= 0 and args.dots:
                pick = words(args.first_pick, 1).item() + place
                dots[at] = floats(args.dots, pick + 1, args.parts)[pick].sum()
        row_at(*args.out, tokens, row, width, dtype).copy_(total)
        if args.dots:
            row_at(*args.grad_weights, tokens, row, top_k, torch.float32).copy_(dots)


def interpret(source, blocks, pointers):
    """It reads each parameter through its own pointer, as the driver does."""
    elements, fields, values = dict(source.elements), source.arguments._fields_, []
    for (name, kind), pointer in zip(fields, pointers, strict=False):
        value = kind.from_address(pointer).value
        if name in elements:
            value = memory(value, 1 if value else 0, dtype=elements[name])
        values.append(value)
        if multiple := dict(source.multiples).get(name):
            assert (value.data_ptr() if name in elements else value) % multiple == 0, name
    hidden = [ctypes.c_void_p.from_address(pointer).value for pointer in pointers[len(fields) :]]
    assert hidden == [None, None]
    source.function()[(blocks,)](*values, source.variant)


@contextmanager
def emulated_kernels(architecture="sm_90a"):
    """Plans that are made in this context, on the CPU, compute. Hopper's have to be in bf16."""
    take_note = Driver.cuLaunchKernel

    def launch(driver, function, *grid_and_more):
        source, pointers = driver._sources[function.value], grid_and_more[-2]
        if isinstance(source, TritonSource):
            return interpret(source, grid_and_more[0], pointers)
        if source.entry == "count":  # on a single rank it only checks the ids
            return take_note(driver, function, *grid_and_more)
        kernel = {"sort": sort, "gemm": gemm, "biases": biases, "sum_picks": sum_picks}[
            source.entry
        ]
        return kernel(source.arguments.from_address(pointers[0]), dict(source.defines))

    with (
        stubbed_driver(architecture),
        mock.patch.object(Driver, "cuLaunchKernel", launch),
        mock.patch.object(arguments, "_encoded", encode),
    ):
        yield
