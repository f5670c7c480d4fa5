"""What the compiler did, as data. Text and pages are rendered from this."""

import html
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from jagfuse._report import files, page, text
from jagfuse._report.cuda import CudaKernel, compile_for_cuda
from jagfuse._report.entries import Entry, Graph, entries_of
from jagfuse.ir.diagnostics import Finding, Journal, Kernel, Stage


@dataclass(frozen=True, repr=False)
class Report:
    graphs: list[Graph]
    kernels: list[Kernel]
    """The kernels that ran, in the order of their first launch."""
    cuda: list[CudaKernel] = field(default_factory=list)
    """Filled by `for_cuda`."""

    @classmethod
    def of(
        cls, journals: Iterable[Journal], kernels: Iterable[Kernel] = (), retries: Iterable[tuple[Journal, str]] = ()
    ) -> "Report":
        kernels, causes = list(kernels), {id(journal): cause for journal, cause in retries}
        graphs = [
            Graph(entries_of(journal, kernels, causes.get(id(journal))), list(journal.stages))
            for journal in journals
            if journal.stages or journal.declined
        ]
        return cls(graphs, kernels)

    @property
    def entries(self) -> list[Entry]:
        """Each finding once, with its source lines and its kernels."""
        return list({entry.finding: entry for graph in self.graphs for entry in graph.entries}.values())

    @property
    def rewrites(self) -> list[Finding]:
        return [entry.finding for entry in self.entries if entry.is_rewritten]

    @property
    def declined(self) -> list[Finding]:
        return [entry.finding for entry in self.entries if not entry.is_rewritten]

    @property
    def stages(self) -> list[Stage]:
        """Each graph as it was captured, and after each pass."""
        return [stage for graph in self.graphs for stage in graph.stages]

    @property
    def summary(self) -> str:
        kernels = text.count(len(self.kernels), "kernel")
        return f"{len(self.rewrites)} rewritten, {len(self.declined)} left as written, {kernels}"

    def for_cuda(self, architecture: str) -> "Report":
        """This report, with its kernels compiled for an architecture such as `"sm_90"`. It needs Triton, but no GPU."""
        return replace(self, cuda=compile_for_cuda(self.kernels, architecture))

    def html(self) -> str:
        return page.render(self.summary, self.graphs, self.kernels, self.cuda)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Writes the stages, the kernels, `report.txt` and `index.html`, and gives the path of that page."""
        contents = files.sources(self.graphs, self.kernels, self.cuda)
        files.write(Path(folder), contents | {"report.txt": f"{self}\n", "index.html": self.html()})
        return Path(folder, "index.html")

    def __repr__(self) -> str:
        advice = '\nnothing was compiled by jagfuse: is the code run by torch.compile(..., backend="jagfuse")?'
        return text.render(self.summary, self.entries, self.kernels, self.cuda) + advice * (not self.graphs)

    def _repr_html_(self) -> str:
        """In a frame, so that the page's style and the notebook's leave each other alone."""
        return f'<iframe sandbox srcdoc="{html.escape(self.html())}" style="width:100%;height:44em;border:0"></iframe>'
