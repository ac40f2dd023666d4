"""Small graphs and point clouds, and real networks for them."""

import warnings

import torch
from torch import nn

with warnings.catch_warnings(action="ignore"):  # It uses TorchScript, which torch deprecates.
    import torch_geometric as pyg


def draw_graphs(count, sizes=range(4, 20)):
    """Each has a truth of two channels at its nodes, their areas, and a Mach number."""
    graphs = []
    for i in range(count):
        n = sizes[7 * i % len(sizes)]
        x, pos, y = torch.randn(n, 3), torch.rand(n, 3), torch.randn(n, 2)
        edges = torch.randint(n, (2, 3 * n))
        own = {"area": torch.rand(n) ** 3, "mach": 0.1 * i, "kind": "ab"[i % 2]}
        graphs.append(pyg.data.Data(x, edges, y=y, pos=pos, **own))
    return graphs


class Network(nn.Module):
    """It has two outputs for each of the `level`. "mixing" lets a batch's graphs see each other."""

    def __init__(self, level="nodes"):
        super().__init__()
        self.first, self.second = pyg.nn.SAGEConv(3, 8), pyg.nn.GCNConv(8, 2)
        self.norm, self.level = nn.BatchNorm1d(8), level

    def forward(self, data):
        hidden = self.norm(self.first(data.x + data.pos, data.edge_index)).tanh()
        out = self.second(nn.functional.dropout(hidden, 0.2, self.training), data.edge_index)
        if self.level == "graph":
            return pyg.nn.global_mean_pool(out, data.batch)
        if self.level == "edges":
            return out[data.edge_index[0]]
        return out - out.mean(0) if self.level == "mixing" else out


def gino_case(count, has_x=True):
    """A GINO, samples as a dataset holds them, and its output for each."""
    from neuralop.models import GINO

    model = GINO(
        2, 1, gno_coord_dim=2, in_gno_radius=0.5, out_gno_radius=0.5, fno_in_channels=2,
        fno_n_modes=(4, 4), fno_hidden_channels=4, fno_n_layers=1, gno_embed_channels=2,
        in_gno_channel_mlp_hidden_layers=[4], out_gno_channel_mlp_hidden_layers=[4],
        gno_use_open3d=False, gno_use_torch_scatter=False,
    ).eval()  # fmt: skip
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, 4)] * 2).view(4, 4, 2)
    samples, outputs = [], []
    for n in range(6, 6 + count):
        inputs = {"input_geom": torch.rand(n + 3, 2), "output_queries": torch.rand(n, 2)}
        inputs |= {"latent_queries": grid} | ({"x": torch.randn(n + 3, 2)} if has_x else {})
        with torch.no_grad():
            outputs.append(model(**{key: value[None] for key, value in inputs.items()})[0])
        samples.append(inputs | {"y": torch.randn(n), "area": torch.rand(n)})
    return model, samples, outputs
