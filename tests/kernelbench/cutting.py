"""A task file with smaller sizes. KernelBench's own are meant to fill a large GPU."""

import ast
import re
import runpy

import torch

SPATIAL = re.compile(r"height|width|depth|\b[DHW]\b|^dim[123]$|image_size|length|seq_len")
SLIDING = re.compile(r"Conv|Pool[23]d|(Batch|Instance|Group)Norm2d")
# The most for a batch, a spatial size, a number of channels and any other. The first under which it runs is taken.
CAPS = [(16, 24, 16, 128), (64, 64, 64, 64), (16, 64, 64, 512), (8, 64, None, 1024), (2, None, None, None)]
CONVOLVING = [(4, size, channels, 128) for channels in (16, 64) for size in (8, 12, 16, 32)]
DEEP = [(4, 32, None, None), (4, 64, None, None), (2, None, None, None)]
MOST_NUMBERS = 1 << 21


class Capping(ast.NodeTransformer):
    def __init__(self, most):
        self.most = most

    def visit_Constant(self, node):
        return ast.Constant(min(node.value, self.most)) if type(node.value) is int and self.most else node

    def visit_BinOp(self, node):
        if any(isinstance(each, ast.Name) for each in ast.walk(node)):
            return node
        return self.visit(ast.Constant(eval(ast.unparse(node))))


def cut_source(text, caps):
    batch, spatial, channels, other = caps
    tree = ast.parse(text)
    for node in tree.body:
        if isinstance(node, ast.Assign):
            name = ast.unparse(node.targets[0])
            most = (
                batch
                if name == "batch_size"
                else spatial
                if SPATIAL.search(name)
                else channels
                if "channel" in name
                else other
            )
            most = max(most // 8, 4) if most and "groups" in name else most
            node.value = Capping(most).visit(node.value)
        elif isinstance(node, ast.FunctionDef) and node.name == "get_inputs":
            Capping(spatial).visit(node)
    return ast.unparse(tree)


def cut_task(path, folder):
    """The path of a copy that runs, with inputs of a modest size if there is such a one."""
    copy, runnable = folder / f"{path.parent.name}_{path.name}", []
    convolving = DEEP if path.parent.name == "level3" else CONVOLVING + DEEP
    for caps in convolving if SLIDING.search(path.read_text()) else CAPS:
        copy.write_text(text := cut_source(path.read_text(), caps))
        try:
            with torch.device("meta"):
                task = runpy.run_path(str(copy))
                size = sum(x.numel() for x in task["get_inputs"]() if torch.is_tensor(x))
            if size > 16 * MOST_NUMBERS:
                continue
            with torch.no_grad():
                task["Model"](*task["get_init_inputs"]())(*task["get_inputs"]())
        except Exception:
            continue
        runnable.append((size, text))
        if size <= MOST_NUMBERS:
            break
    copy.write_text(min(runnable)[1] if runnable else cut_source(path.read_text(), CAPS[-1]))
    return copy
