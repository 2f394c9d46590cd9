"""Ops run inside an AOTInductor package with no Python frame. One is too slow to build in CI."""

import sys
import tempfile

import dlbridge
import dlbridge_probe as probe
import torch

cdist, peak = dlbridge.op(probe.cdist_into), dlbridge.op(probe.peak_into)
weigh = dlbridge.op(probe.weigh_into, backward=lambda inputs, output, grad: (None, None))
tally = dlbridge.op(probe.tally_into, mutates=[0])


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.rand(3))

    def forward(self, a, b, total):
        distances = weigh(cdist(a, b.T), self.weights, by=0.5)
        return *peak(distances), tally(total, distances[0])


def main():
    model, b = Model(), torch.rand(2, 3)
    sizes = {0: torch.export.Dim("m")}, None, None
    program = torch.export.export(model, (torch.rand(4, 2), b, torch.ones(3)), dynamic_shapes=sizes)
    with tempfile.TemporaryDirectory() as folder:
        path = torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/it.pt2")
        run = torch._inductor.aoti_load_package(path).loader.run

    a, totals, frames = torch.rand(7, 2), [torch.ones(3), torch.ones(3)], []
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code))
    results = run([a, b, totals[0]])
    sys.setprofile(None)
    assert not frames, frames
    with torch.no_grad():
        torch.testing.assert_close(results, list(model(a, b, totals[1])))
    torch.testing.assert_close(*totals)
    print("an AOTInductor package ran four ops with no Python frame")


if __name__ == "__main__":
    main()
