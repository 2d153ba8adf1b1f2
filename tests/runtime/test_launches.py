import numpy as np
import pytest

import tilec
from tests.runtime.launches import launch_probe
from tests.runtime.programs import axpy_kernel


@pytest.mark.parametrize(
    ("cluster", "asked", "resident"), [(1, None, 2), (2, None, 4), (1, 5, 5), (2, 5, 4), (2, 1, 2)]
)
def test_a_simulated_card_holds_whole_clusters_and_its_counter_resets_itself(cluster, asked, resident):
    kernel = launch_probe(cluster=cluster)
    for _ in range(2):
        kernel.simulate(seen := np.full((8, 4), -7, "int32"), resident_blocks=asked)
        assert seen[:resident].tolist() == [[resident, 0, block, block] for block in range(resident)]
        assert (seen[resident:] == -7).all()


def test_a_grid_must_suit_its_clusters_and_fit_if_it_is_cooperative():
    seen, kernel = np.zeros((8, 4), "int32"), launch_probe(blocks=5, cooperative=True)
    kernel.simulate(seen)
    assert sorted(seen[:5, 3]) == [0, 1, 2, 3, 4]
    with pytest.raises(tilec.ResourceError, match=r"grid's 5 blocks .* only 4 at once"):
        kernel.simulate(seen, resident_blocks=4)
    with pytest.raises(tilec.ArgumentError, match="positive integer"):
        kernel.simulate(seen, resident_blocks=0)
    with pytest.raises(tilec.ArgumentError, match=r"clusters of \(2, 1, 1\) do not divide along x"):
        launch_probe(blocks=5, cluster=2).simulate(seen)


def test_the_source_on_show_has_no_line_directives():
    assert "#line" in axpy_kernel()._variants.hopeful.source
    assert "#line" not in axpy_kernel().get_kernel_source()


@pytest.mark.gpu
@pytest.mark.parametrize(("cluster", "cooperative"), [(1, False), (2, False), (1, True)])
def test_counters_under_streams_and_graphs(cluster, cooperative):
    torch = pytest.importorskip("torch")
    kernel = launch_probe(cluster=cluster, cooperative=cooperative, rows=1 << 14)
    outputs = [torch.zeros((1 << 14, 4), dtype=torch.int32, device="cuda") for _ in range(4)]
    kernel(outputs[0])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        kernel(outputs[1])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel(outputs[2])
        kernel(outputs[3])
    graph.replay()
    graph.replay()
    torch.cuda.synchronize()
    assert len({int(seen[0, 1]) for seen in outputs}) == 4
    for seen in outputs:
        resident = int(seen[0, 0])
        assert resident >= torch.cuda.get_device_properties(0).multi_processor_count // 2
        assert seen[:resident, 2].tolist() == sorted(seen[:resident, 3].tolist()) == list(range(resident))
