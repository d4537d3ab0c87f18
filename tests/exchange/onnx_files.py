"""Checks an ONNX file, and runs it."""

import numpy as np
import onnx
import onnxruntime


def outputs_of(path, *arrays):
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    pairs = zip(session.get_inputs(), arrays, strict=True)
    outputs = session.run(None, {end.name: np.asarray(x, np.float32) for end, x in pairs})
    return {end.name: y for end, y in zip(session.get_outputs(), outputs, strict=True)}
