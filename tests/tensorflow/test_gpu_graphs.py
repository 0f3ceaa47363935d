"""What would go wrong only on a GPU, as far as the graphs that it would be given can show."""

import importlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import ROWS, WIDTH, assert_same
from processes import run_python
from tensorflow.python.client import device_lib
from tensorflow.python.eager import context

import lowtide
from lowtide.backends.tensorflow import devices, memory, private
from lowtide.backends.tensorflow.capture import optimize
from lowtide.backends.tensorflow.capture.prepare import prepare
from lowtide.backends.tensorflow.checkpoint import journal
from lowtide.backends.tensorflow.graphdef import cudnn, directives, nodes
from lowtide.backends.tensorflow.input_gradients import frozen
from lowtide.backends.tensorflow.input_gradients import program as input_gradients
from lowtide.devices import cards
from lowtide.graph.dependencies import depth_first, predecessors
from lowtide.transforms.decision import Decision

H100 = cards.named("H100")
X = tf.constant(np.random.default_rng(0).normal(size=(ROWS, WIDTH)), tf.float32)
SEQUENCES = tf.ones((64, 8, 4))
FORWARD, BACKWARD = "CudnnRNNV3", "CudnnRNNBackpropV3"


@pytest.fixture
def with_cudnn(monkeypatch):
    """Keras 3 traces its recurrent layers as it does on a GPU."""
    rnn = importlib.import_module("keras.src.backend.tensorflow.rnn")
    monkeypatch.setattr(rnn, "_is_gpu_available", lambda: True)


@pytest.fixture
def registered(monkeypatch):
    """Each function that lowtide hands to the runtime, followed by those that it calls."""
    found, register = [], private.Function.__init__

    def noting(self, definition, library, optimize):
        found.append([definition, *library])
        register(self, definition, library, optimize)

    monkeypatch.setattr(private.Function, "__init__", noting)
    return found


def executed(call):
    """A call's result, and the nodes that the executor was given after all of its passes."""
    context.enable_run_metadata()
    try:
        result = call()
        functions = context.export_run_metadata().function_graphs
    finally:
        context.disable_run_metadata()
    return result, [node for f in functions for graph in f.partition_graphs for node in graph.node]


def all_nodes(graph_def):
    return [*graph_def.node, *(n for f in graph_def.library.function for n in f.node_def)]


def of_kind(protos, op):
    return [proto for proto in protos if proto.op == op]


def recurrent(library=keras, layer="LSTM", **options):
    loop = getattr(library.layers, layer)(32, **options)
    return library.Sequential([library.Input((8, 4)), loop, library.layers.Dense(3)])


def chain(ending=lambda h: h):
    """A step that a budget makes repeat operations."""
    random = np.random.default_rng(0)
    weights = [tf.Variable(random.normal(0, 0.2, (WIDTH, WIDTH)), dtype="float32") for _ in "abcd"]

    def step(h):
        with tf.GradientTape() as tape:
            for weight in weights:
                h = tf.tanh(h @ weight)
            loss = tf.reduce_mean(h**2)
        return tape.gradient(loss, weights), ending(h)

    return step


def gradient_of(forward, variables):
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(forward(x))
        return tape.gradient(loss, variables)

    return step


# Control flow


def _cond(count):
    return tf.cond(count > 0, lambda: count + 1, lambda: count - 1)


def _case(count):
    return tf.switch_case(count % 2, [lambda: count + 1, lambda: count - 1])


def _loop(count):
    return tf.while_loop(lambda i, _: i < 3, lambda i, c: (i + 1, _cond(c)), (0, count))[1]


@pytest.mark.parametrize("branching", [_cond, _case, _loop])
def test_control_flow_between_compiled_segments_is_lowered(branching):
    step = chain(lambda h: branching(tf.cast(h[0, 0] > 0, tf.int32)))
    planned = lowtide.function(step, "min", jit_compile=True)
    result, ran = executed(lambda: planned(X))
    kinds = {node.op.removeprefix("Stateless") for node in ran}
    assert "Merge" in kinds
    assert not kinds & {"If", "Case", "While"}
    assert_same(result, step(X))


def test_a_function_that_xla_compiles_is_left_as_it_is(registered):
    inner = tf.function(_cond, jit_compile=True)
    step = chain(lambda h: inner(tf.cast(h[0, 0] > 0, tf.int32)))
    assert_same(lowtide.function(step, "min")(X), step(X))
    (cond,) = [n for f in registered[-1] for n in f.node_def if n.op.endswith("If")]
    assert not {directives.LOWER, directives.MAY_CLUSTER} & set(cond.attr)


# cuDNN's recurrent layers


def test_only_a_forward_operation_without_dropout_is_repeatable():
    def node(op, **rates):
        attributes = {key: tf.compat.v1.AttrValue(f=rate) for key, rate in rates.items()}
        return nodes.new_node("rnn", op, **attributes)

    bare = node(FORWARD)
    assert cudnn.is_repeatable(bare)
    assert not bare.attr
    assert cudnn.is_repeatable(nodes.Node(node(FORWARD, dropout=0), "rnn", FORWARD, (), ()))
    assert not cudnn.is_repeatable(node(FORWARD, dropout=0.5))
    assert not cudnn.is_repeatable(node(BACKWARD))


def jacobian_program(model):
    def forward(_, tensors):
        return [model(tensors[0])], 3

    state = [getattr(v, "_value", v) for v in model.variables]
    return input_gradients.GradientProgram(
        forward, state, [((2, 8, 4), np.dtype("float32"))], [None]
    )


def passes_of(program):
    return program._concrete.outputs[0].shape[1]


@pytest.mark.parametrize("layer", ["LSTM", "GRU"])
def test_input_gradients_use_a_reserve_space_once(with_cudnn, layer):
    program = jacobian_program(recurrent(layer=layer))
    protos = all_nodes(program._concrete.graph.as_graph_def())
    assert (len(of_kind(protos, FORWARD)), len(of_kind(protos, BACKWARD))) == (1, 1)


def test_input_gradients_of_keras_2_make_one_pass_only_where_cudnn_can_be_chosen():
    model = recurrent(pytest.importorskip("tf_keras"))
    with cards.assuming(H100):
        on_gpu = jacobian_program(model)
    on_cpu = jacobian_program(model)
    assert (passes_of(on_gpu), passes_of(on_cpu)) == (1, 3)
    for_workers = [frozen._session_config(p.freeze()).graph_options for p in (on_gpu, on_cpu)]
    first, second = (options.rewrite_options for options in for_workers)
    assert first.implementation_selector != first.OFF
    assert second.implementation_selector == second.OFF


def test_one_pass_at_a_time_gives_the_same_jacobian(monkeypatch):
    model, x = recurrent(), np.random.default_rng(0).normal(size=(3, 8, 4)).astype("float32")
    expected = lowtide.input_gradients(model, x)
    monkeypatch.setattr(cudnn, "is_called", lambda _: True)
    assert_same(lowtide.input_gradients(model, x), expected)


@pytest.mark.filterwarnings("ignore:.*known only at run time")
@pytest.mark.parametrize("budget", [None, "min"])
def test_each_gradient_of_a_persistent_tape_has_its_own_reserve_space(with_cudnn, budget):
    model = recurrent(use_cudnn=True)
    # Only these keep the kernel on the whole sequence.
    options = {"recompute": "cheap"} if budget else {}
    block = lowtide.checkpoint(lambda x: model(x), budget, **options)

    def step(x):
        with tf.GradientTape(persistent=True) as tape:
            y = block(x)
            losses = y[:, 0], y[:, 1]
        return [tape.gradient(loss, model.trainable_variables) for loss in losses]

    with cards.assuming(H100):
        graph = tf.function(step, autograph=False).get_concrete_function(SEQUENCES).graph
        outputs = [tensor.op.name for tensor in graph.outputs]
        flat, _ = optimize.optimize(
            graph.as_graph_def(), graph.inputs, outputs, devices.current(), fuse=False
        )
    backward = of_kind(flat.node, BACKWARD)
    by_name = {node.name: node for node in flat.node}

    def maker(name):
        node = by_name[nodes.parse_port(name)[0]]
        return maker(node.input[0]) if node.op == "Identity" else node.name

    assert len(backward) == 2
    assert len({maker(node.input[11]) for node in backward}) == 2


@pytest.mark.parametrize(("dropout", "runs"), [(0.0, 2), (0.5, 1)])
def test_an_eager_block_runs_cudnn_again_unless_it_draws(dropout, runs):
    made, entries = [], {}

    def kernel():
        made.append(tf.ones(3))
        return made[-1:]

    operation = private.EagerOperation(FORWARD, [X], ("dropout", dropout), 1, kernel)
    for again in (False, True):
        journal.Run(entries, private.tensor_id(tf.constant(0)), {}, again).execute(operation)
    assert len(made) == runs


@pytest.mark.parametrize("layer", ["LSTM", "GRU"])
def test_loops_take_cudnn(with_cudnn, layer):
    model = recurrent(layer=layer)

    def scanned(x):
        xs = tf.reshape(x, (4, 16, 8, 4))
        total, _ = lowtide.scan(lambda c, x: (c + model(x), None), tf.zeros((16, 3)), xs)
        return total

    for forward in (lowtide.microbatch(lambda x: model(x), 16), scanned):
        step = tf.function(gradient_of(forward, model.trainable_variables), autograph=False)
        protos = all_nodes(step.get_concrete_function(SEQUENCES).graph.as_graph_def())
        assert len(of_kind(protos, BACKWARD)) == 1


def test_a_loop_keeps_the_form_of_keras_2_layers_that_it_was_traced_with():
    model = recurrent(pytest.importorskip("tf_keras"))
    step = gradient_of(lowtide.microbatch(lambda x: model(x), 16), model.trainable_variables)
    concrete = tf.function(step, autograph=False).get_concrete_function(SEQUENCES)
    graph_def = concrete.graph.as_graph_def()
    library = nodes.library_of(graph_def)
    called = [library[name] for name in nodes.called_functions(graph_def.node, library)]
    interfaces = {f.attr[directives.INTERFACE].s for f in called if directives.INTERFACE in f.attr}
    assert interfaces
    assert all(b"_lowtide_" in interface for interface in interfaces)
    assert_same(concrete(SEQUENCES), gradient_of(model, model.trainable_variables)(SEQUENCES))


def test_a_worker_without_a_gpu_says_why_it_cannot_run_cudnn(with_cudnn, monkeypatch):
    step = jacobian_program(recurrent()).freeze()
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
    monkeypatch.setattr(private, "function_config", lambda: config)
    with pytest.raises(lowtide.UnsupportedError, match="use_cudnn=False"):
        frozen.thaw(step)


# Grappler's mixed precision


@pytest.mark.costly
def test_automatic_mixed_precision_is_planned_for_a_gpu_unless_xla_would_skip_it():
    code = """
        import tensorflow as tf
        from lowtide.backends.tensorflow import devices
        from lowtide.backends.tensorflow.capture import optimize
        from lowtide.devices import cards

        tf.config.optimizer.set_experimental_options({"auto_mixed_precision": True})
        step = tf.function(lambda x: tf.reduce_sum(x @ x), autograph=False)
        graph = step.get_concrete_function(tf.TensorSpec((4, 64, 64))).graph
        for xla in (False, True):
            with cards.assuming(cards.named("H100")):
                arguments = graph.inputs, [graph.outputs[0].op.name], devices.current(), False, xla
                optimized, _ = optimize.optimize(graph.as_graph_def(), *arguments)
            (product,) = (node for node in optimized.node if "MatMul" in node.op)
            print(tf.as_dtype(product.attr["T"].type).name)
    """
    if not tf.test.is_built_with_cuda():
        pytest.skip("only a CUDA build has kernels for the pass to choose")
    assert run_python(code).split() == ["float16", "float32"]


# Auto-clustering


@pytest.mark.sample
@pytest.mark.parametrize("flags", ["", "--tf_xla_auto_jit=2"])
@pytest.mark.costly
def test_auto_clustering_leaves_plans_and_repeated_draws_alone(flags):
    code = """
        import sys
        import numpy as np
        import tensorflow as tf
        from tensorflow.python.eager import context
        import lowtide

        if not sys.argv[1]:
            tf.config.optimizer.set_jit("autoclustering")
        weights, x = [tf.Variable(tf.eye(32)) for _ in range(4)], tf.ones((4096, 32))

        def layers(h):
            for weight in weights:
                h = tf.tanh(h @ weight)
            return h

        def step(h, forward=layers):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(forward(h) ** 2)
            return tape.gradient(loss, weights)

        def clusters(function):
            context.enable_run_metadata()
            function(x)
            functions = context.export_run_metadata().function_graphs
            context.disable_run_metadata()
            kinds = [n.op for f in functions for graph in f.partition_graphs for n in graph.node]
            assert kinds
            return kinds.count("_XlaRun")

        planned, block = lowtide.function(step, "min"), lowtide.checkpoint(layers, "min")
        assert clusters(tf.function(step))
        assert not clusters(planned)
        assert not clusters(tf.function(lambda h: planned(h)))
        assert not clusters(lambda h: step(h, block))

        def dropped(h):
            seed = tf.cast(h[0, :2], tf.int32)
            return tf.nn.experimental.stateless_dropout(h * h * h, 0.5, seed) * h

        def both(forward):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = forward(x)
            return y, tape.gradient(y, x)

        expected = both(dropped)
        looped = lambda h: lowtide.scan(lambda c, _: (dropped(c), None), h, length=1)[0]
        for forward in (lowtide.checkpoint(dropped), looped):
            np.testing.assert_allclose(tf.function(lambda: both(forward))(), expected)
    """
    run_python(code, flags, TF_XLA_FLAGS=f"--tf_xla_cpu_global_jit {flags}")


def test_what_orders_a_block_or_backward_passes_stays_out_of_clusters():
    def unclustered(concrete):
        protos = concrete.graph.as_graph_def().node
        return [n.op for n in protos if directives.MAY_CLUSTER in n.attr]

    weight = tf.Variable(X[:WIDTH])
    step = gradient_of(lowtide.checkpoint(lambda x: tf.tanh(x @ weight)), [weight])
    assert "Identity" in unclustered(tf.function(step, autograph=False).get_concrete_function(X))
    model = keras.Sequential([keras.Input((8, 4)), keras.layers.Dense(1)])
    assert unclustered(jacobian_program(model)._concrete) == ["OneHot"] * 3


# int32 on the host


@pytest.mark.parametrize("on_gpu", [True, False])
def test_no_gate_takes_an_int32_tensor_off_a_gpu(registered, on_gpu):
    step = chain(lambda h: tf.cast(tf.argmax(h[..., None] * [1, -1], 2, tf.int32), tf.float32) * h)
    with cards.assuming(H100 if on_gpu else None):
        planned = lowtide.function(step, "min", split=False)
        tf.function(lambda x: planned(x), autograph=False).get_concrete_function(X)
    protos = registered[-1][0].node_def
    (cast,) = [n for n in of_kind(protos, "Cast") if n.attr["SrcT"].type == tf.int32]
    assert ("/wait_" not in cast.input[0]) == on_gpu
    assert any(edge.startswith("^") for edge in cast.input) == on_gpu


# Devices


def test_the_size_of_a_pool_is_read_without_building_the_devices_again(monkeypatch):
    (expected,) = [d.memory_limit for d in device_lib.list_local_devices() if "CPU:0" in d.name]
    monkeypatch.delattr(device_lib, "list_local_devices")
    assert private.memory_limit("/device:CPU:0") == expected


def test_a_thawed_step_sees_the_gpus_that_the_process_was_given(monkeypatch):
    model = keras.Sequential([keras.Input((8, 4)), keras.layers.Dense(1)])
    step, configs, session = jacobian_program(model).freeze(), [], tf.compat.v1.Session
    own = tf.compat.v1.ConfigProto(
        device_count={"GPU": 1}, gpu_options={"visible_device_list": "3"}
    )
    monkeypatch.setattr(private, "function_config", lambda: own)

    def noting(graph, config):
        configs.append(config)
        return session(graph=graph)

    monkeypatch.setattr(tf.compat.v1, "Session", noting)
    frozen.thaw(step)
    (config,) = configs
    assert (config.device_count["GPU"], config.gpu_options.visible_device_list) == (1, "3")


def test_every_gpu_starts_its_nccl_reductions_once_and_in_the_same_order():
    gpus = ["/device:GPU:0", "/device:GPU:1"]

    def step(x):
        sums = []
        for gpu in gpus:
            with tf.device(gpu):
                # Nothing but the program's order relates the two reductions.
                sums += [
                    tf.raw_ops.NcclAllReduce(
                        input=make(x), reduction="sum", num_devices=2, shared_name=name
                    )
                    for name, make in (("first", tf.tanh), ("second", tf.sin))
                ]
        return sums

    concrete = tf.function(step, autograph=False).get_concrete_function(X)
    with cards.assuming(H100):
        parts = prepare(concrete, concrete.inputs, replicas=gpus).parts
    for gpu, part in zip(gpus, parts, strict=True):
        ops, before = part.graph.ops, predecessors(part.graph)
        protos = [part.node(op).proto for op in ops]
        first, second = (i for i, proto in enumerate(protos) if proto.op == "NcclAllReduce")
        assert [protos[i].attr["shared_name"].s for i in (first, second)] == [b"first", b"second"]
        assert all(ops[i].effect and protos[i].device == gpu for i in (first, second))
        assert first in depth_first([second], before.__getitem__, set())


# TF32


def in_tf32(x):
    """Rounded to the ten bits that TF32 keeps."""
    return tf.bitcast((tf.bitcast(x, tf.int32) + 2**12) // 2**13 * 2**13, tf.float32)


@pytest.mark.parametrize(
    ("on_host", "scale", "agrees"), [(False, 1.0, True), (False, 1.1, False), (True, 1.0, False)]
)
def test_verify_allows_for_tf32_on_a_gpu_only(monkeypatch, on_host, scale, agrees):
    weight = tf.Variable(X[:WIDTH])
    planned = lowtide.function(lambda x: tf.tanh(x @ weight) @ weight, "min")

    def rounding(tensors):
        hidden = tf.tanh(in_tf32(tensors[0]) @ in_tf32(weight))
        return scale * in_tf32(hidden) @ in_tf32(weight)

    monkeypatch.setattr(Decision, "program", lambda *_: rounding)
    monkeypatch.setattr(memory, "is_on_host", lambda: on_host)
    if agrees:
        assert lowtide.verify(planned, X).largest_difference > 1e-4
    else:
        with pytest.raises(lowtide.MismatchError):
            lowtide.verify(planned, X)


def test_a_second_run_may_differ_by_tf32_on_a_gpu_only():
    sample = np.linspace(0, 1, 9)
    assert not journal._is_close(1.002 * sample, sample, tf.float32)
    with cards.assuming(H100):
        assert journal._is_close(1.002 * sample, sample, tf.float32)
        assert not journal._is_close(1.2 * sample, sample, tf.float32)
