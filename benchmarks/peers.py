"""What an expert would do by hand: recompute chosen blocks of the model.

These exist to be timed. tf.recompute_grad draws new dropout masks and updates moving
statistics twice, so its results are wrong on most of these models.
"""

import itertools

import keras


def blocks_of(model):
    """The finest split of a model's layers into blocks whose ends a person would pick.

    A block ends where the main path narrows to one tensor: after each residual sum or
    concatenation, or after every layer of a plain chain. A U-Net's skips cross those ends.
    """
    layers = [node.operation for node in _nodes(model)]
    joins = (keras.layers.Concatenate, keras.layers.Add, keras.layers.MaxPooling2D)
    ends = [
        i + 1 for i, op in enumerate(layers) if isinstance(op, joins) or type(op).__name__ == "Add"
    ]
    ends = ends or list(range(1, len(layers)))
    return sorted({0, *ends, len(layers)})


def hand_tuned(model, stride):
    """Recompute every `stride` blocks as one."""
    nodes = _nodes(model)
    ends = blocks_of(model)
    ends = sorted({*ends[::stride], ends[-1]})

    def call(inputs, training=None, mask=None):
        tensors = {id(model.inputs[0]): inputs}
        for start, end in itertools.pairwise(ends):
            block, later = nodes[start:end], nodes[end:]
            made = [id(tensor) for node in block for tensor in node.outputs]
            used = [id(tensor) for node in block for tensor in node.input_tensors]
            needed = {id(t) for node in later for t in node.input_tensors} | {id(model.outputs[0])}
            given = [key for key in dict.fromkeys(used) if key not in made]
            run = _block(block, given, [key for key in made if key in needed], training)
            # Integer inputs cannot be recomputed from, and the last block's turn comes at once.
            floating = all(keras.backend.is_float_dtype(tensors[key].dtype) for key in given)
            results = (_recomputed(run, block) if later and floating else run)(
                *(tensors[key] for key in given)
            )
            tensors.update(zip((key for key in made if key in needed), results, strict=True))
        return tensors[id(model.outputs[0])]

    model.call = call
    return model


def _recomputed(run, nodes):
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return tf.recompute_grad(run)
    import jax

    # What a block assigns has to leave jax.checkpoint as a result.
    variables = [v for node in nodes for v in getattr(node.operation, "variables", ())]
    changing = [v for v in variables if not v.trainable]

    @jax.checkpoint
    def pure(values, *inputs):
        with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
            results = run(*inputs)
        return results, [scope.get_current_value(v) for v in changing]

    def call(*inputs):
        results, values = pure([v.value for v in variables], *inputs)
        for variable, value in zip(changing, values, strict=True):
            variable.assign(value)
        return results

    return call


def _block(nodes, given, wanted, training):
    def run(*inputs):
        tensors = dict(zip(given, inputs, strict=True))
        for node in nodes:
            args, kwargs = node.arguments.fill_in(tensors)
            if getattr(node.operation, "_call_has_training_arg", False):
                kwargs["training"] = training
            outputs = keras.tree.flatten(node.operation(*args, **kwargs))
            tensors.update(zip(map(id, node.outputs), outputs, strict=True))
        return [tensors[key] for key in wanted]

    return run


def _nodes(model):
    graph = getattr(model, "_functional", None) or model
    by_depth = sorted(graph._nodes_by_depth.items(), reverse=True)
    return [node for _, nodes in by_depth for node in nodes if not node.is_input]
