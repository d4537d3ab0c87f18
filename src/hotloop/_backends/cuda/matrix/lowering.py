"""Turns each task into calls. It needs no GPU, only its `Limits`."""

from hotloop._backends import tasks
from hotloop._backends.cuda.limits import Limits
from hotloop._backends.cuda.matrix import columns, elements, matmul
from hotloop._backends.cuda.matrix.call import Call


def calls_for(
    task: tasks.Task, scratch: tasks.Scratch, limits: Limits, setting: tasks.Setting | None
) -> list[Call]:
    match task:
        case tasks.Map():
            return [elements.map_call(task)]
        case tasks.Matmul():
            return matmul.matmul_calls(task, scratch, limits, setting)
        case tasks.Copy():
            return [elements.copy_call(task)]
        case tasks.Sum():
            return elements.sum_calls(task, scratch)
        case tasks.Draw():
            return [elements.draw_call(task)]
    assert isinstance(task, columns.ColumnTask)
    return columns.column_calls(task, limits, setting)
