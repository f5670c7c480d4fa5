"""The bytecode instructions that mean something else for rows, or inside a lifted loop.

A handler returns True if it has carried the instruction out. Otherwise Dynamo does, on the stack as it is left.
"""

from jagfuse.capture.tracing.instructions import flow, queries, subscripts
from jagfuse.capture.tracing.instructions.appends import extend, insert_first, is_own_list
from jagfuse.capture.tracing.instructions.table import HANDLERS, NotOverRows

__all__ = ["HANDLERS", "NotOverRows", "extend", "flow", "insert_first", "is_own_list", "queries", "subscripts"]
