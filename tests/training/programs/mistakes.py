"""Jobs that exit 0 with weights that are wrong."""

import copy

from kit import (
    TORCH,
    Module,
    Wrap,
    adam,
    assign,
    average,
    batches,
    case,
    clear,
    divide_data,
    error,
    freeze,
    fw,
    main,
    network,
    nn,
    seed,
    set_rate,
    sgd,
    train,
    update,
)


@case(ranks=2)
def bad_sample(rank):
    model = Wrap(network())
    optimizer = adam(model.parameters())
    for step, x, y in batches():
        update(error(model(x), (y - y - 1).log() if (rank, step) == (1, 21) else y), optimizer)


@case(ranks=3)
def root_of_zero(rank):
    model = Wrap(network())
    optimizer = sgd(model.parameters())
    for step, x, y in batches():
        output = model(x)
        update(error(output, y * 0 + output.detach() if (rank, step) == (2, 13) else y).sqrt(), optimizer)


@case(ranks=2)
def root_of_zero_averaged_by_hand(rank):
    model = network()
    optimizer = sgd(model.parameters())
    for step, x, y in batches():
        output = model(x)
        clear(optimizer)
        error(output, output.detach() if (rank, step) == (1, 13) else y).sqrt().backward()
        average(parameter.grad for parameter in model.parameters())
        optimizer.step()


@case()
def guard_hides_bad_weights(rank):
    model = network()
    optimizer = sgd(model.parameters())
    for step, x, y in batches():
        output = model(x)
        loss = error(output, output.detach() if step == 19 else y).sqrt()
        if bool(loss.isfinite()):
            update(loss, optimizer)


def deep():
    """So many tensors that most steps call no check."""
    return nn.Sequential(*(nn.LayerNorm(8) for _ in range(70)), nn.Linear(8, 2))


@case(ranks=2)
def bad_sample_in_a_deep_model(rank):
    model = Wrap(deep())
    optimizer = sgd(model.parameters())
    for step, x, y in batches(60):
        update(error(model(x), (y - y - 1).log() if (rank, step) == (1, 37) else y), optimizer)


@case()
def deep_model_never_cleared(rank):
    model = deep()
    optimizer = adam(model.parameters(), 1e-4)
    for _, x, y in batches(66):
        error(model(x), y).backward()
        optimizer.step()


@case(ranks=2)
def deep_model_unwrapped_later(rank):
    inner = deep()
    model = Wrap(inner)
    optimizer = sgd(model.parameters())
    for step, x, y in batches(130):
        update(error((model if step < 40 else inner)(x), y), optimizer)


@case(ranks=2)
def rate_too_high(rank):
    model = Wrap(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2)))
    train(model, sgd(model.parameters(), 3.0))


@case(only="torch")
def scaler_finds_no_scale(rank, fused=False):
    model, scaler = network(), fw.amp.GradScaler("cpu")
    optimizer = fw.optim.Adam(model.parameters(), fused=fused)
    for _, x, y in batches():
        clear(optimizer)
        output = model(x)
        scaler.scale(error(output, y) + (output - output).sqrt().sum()).backward()
        scaler.step(optimizer)
        scaler.update()


@case(only="torch")
def fused_scaler_finds_no_scale(rank):
    scaler_finds_no_scale(rank, fused=True)


@case(ranks=2)
def inner_model_is_called(rank):
    inner = network()
    wrapper = Wrap(inner)
    train(inner, sgd(wrapper.parameters()))


@case(ranks=2)
def no_sync_throughout(rank):
    model = Wrap(network())
    with model.no_sync():
        train(model)


@case(ranks=2)
def unfrozen_after_wrapping(rank):
    inner = network()
    freeze(inner[0])
    model = Wrap(inner)
    optimizer = sgd(model.parameters())
    for step, x, y in batches():
        freeze(inner[0], step < 11)
        update(error(model(x), y), optimizer)


@case(ranks=3)
def schedule_on_one_rank(rank):
    model = Wrap(network())
    optimizer = sgd(model.parameters())
    for step, x, y in batches():
        set_rate(optimizer, 0.01 if rank == 0 and step >= 18 else 0.05)
        update(error(model(x), y), optimizer)


@case(ranks=3)
def gradients_scaled_on_one_rank(rank):
    model = Wrap(network())
    optimizer = sgd(model.parameters())
    for _, x, y in batches():
        clear(optimizer)
        error(model(x), y).backward()
        if rank == 1:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()


@case(ranks=2)
def loaded_on_one_rank(rank):
    model = Wrap(network())
    for parameter in model.parameters() if rank == 0 else ():
        assign(parameter, parameter.detach() * 0.5)
    train(model)


@case(ranks=2)
def averaged_by_hand_from_other_seeds(rank):
    seed(rank)
    model = network()
    optimizer = sgd(model.parameters())
    for _, x, y in batches():
        clear(optimizer)
        error(model(x), y).backward()
        average(parameter.grad for parameter in model.parameters())
        optimizer.step()


@case(ranks=2)
def wrapper_is_forgotten(rank):
    divide_data()
    train(network())


@case(ranks=2)
def head_beside_the_wrapper(rank):
    divide_data()
    norm = nn.BatchNorm1d(8) if TORCH else nn.BatchNorm1D(8)
    train(nn.Sequential(Wrap(nn.Sequential(nn.Linear(8, 8), norm)), nn.Linear(8, 2)))


@case(only="torch")
def norms_are_rounded_away(rank):
    model = nn.Sequential(nn.Linear(8, 64), nn.RMSNorm(64), nn.Linear(64, 2)).bfloat16()
    optimizer = adam(model.parameters(), 5e-4)
    for _, x, y in batches(80):
        update(error(model(x.bfloat16()), y), optimizer)


@case()
def head_is_replaced(rank):
    model = network()
    optimizer = sgd(model.parameters())
    model[2] = nn.Linear(8, 2)
    train(model, optimizer)


@case()
def model_is_copied_after_the_optimizer(rank):
    model = network()
    train(copy.deepcopy(model), sgd(model.parameters()))


class Blocks(Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = [nn.Linear(8, 8), nn.Linear(8, 8)], nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.blocks[1](self.blocks[0](x)))


@case()
def layers_in_a_plain_list(rank):
    train(Blocks())


@case()
def graph_is_cut(rank):
    model = network()
    optimizer = sgd(model.parameters())
    for _, x, y in batches():
        update(error(model[2](model[0](x).detach()), y), optimizer)


@case()
def step_is_forgotten(rank):
    model = network()
    optimizer = sgd(model.parameters())
    for _, x, y in batches():
        clear(optimizer)
        error(model(x), y).backward()


@case()
def second_optimizer_is_forgotten(rank):
    model = network()
    _, head = sgd(model[0].parameters()), sgd(model[2].parameters())
    train(model, head)


@case()
def backward_is_forgotten(rank):
    model = network()
    optimizer = sgd(model.parameters())
    data = [fw.ones([48, 8])]
    loader = fw.utils.data.DataLoader(data[0]) if TORCH else fw.io.DataLoader(fw.io.TensorDataset(data))
    for _ in loader:
        model(data[0])
        optimizer.step()


@case()
def cleared_too_late(rank):
    model = network()
    optimizer = adam(model.parameters())
    for _, x, y in batches():
        error(model(x), y).backward()
        clear(optimizer)
        optimizer.step()


@case(ranks=2)
def cleared_once_an_epoch(rank):
    model = Wrap(network())
    optimizer = adam(model.parameters())
    for step, x, y in batches():
        error(model(x), y).backward()
        optimizer.step()
        if step % 16 == 0:
            clear(optimizer)


@case(only="torch")
def cleared_for_each_micro_batch(rank):
    model = network()
    optimizer = sgd(model.parameters())
    for number, x in enumerate(fw.utils.data.DataLoader(fw.randn(240, 8), 4), 1):
        clear(optimizer)
        error(model(x), x[:, :2]).backward()
        if number % 3 == 0:
            optimizer.step()


@case()
def schedule_ends_early(rank):
    model = network()
    optimizer = sgd(model.parameters())
    for step, x, y in batches(200):
        set_rate(optimizer, 0.05 * max(0.0, 1 - step / 10))
        update(error(model(x), y), optimizer)


@case(only="torch")
def updates_are_rounded_away(rank):
    model = network().bfloat16()
    optimizer = sgd(model.parameters(), 1e-6)
    for _, x, y in batches():
        update(error(model(x.bfloat16()), y), optimizer)


main()
