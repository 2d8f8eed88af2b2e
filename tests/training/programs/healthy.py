"""Jobs that are right, although each looks like one of the mistakes."""

import contextlib
import copy
import gc
import pickle
import weakref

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
    dist,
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
def accumulation(rank):
    model = Wrap(network())
    optimizer = adam(model.parameters())
    for number, x, y in batches(144):
        with model.no_sync() if number % 3 else contextlib.nullcontext():
            (error(model(x), y) / 3).backward()
        if number % 3 == 0:
            optimizer.step()
            clear(optimizer)
    return model


@case(only="torch")
def gradients_summed_in_a_buffer(rank):
    def move(parameter):
        parameter.main_grad += parameter.grad
        parameter.grad = None

    model = network()
    optimizer = adam(model.parameters())
    for parameter in model.parameters():
        parameter.main_grad = fw.zeros_like(parameter)
        parameter.register_post_accumulate_grad_hook(move)
    for number, x, y in fw.utils.data.DataLoader(list(batches(96)), batch_size=None):
        error(model(x), y).backward()
        if number % 2 == 0:
            for parameter in model.parameters():
                parameter.grad, parameter.main_grad = parameter.main_grad, fw.zeros_like(parameter)
            optimizer.step()
            clear(optimizer)
    return model


@case(ranks=2)
def many_tensors(rank):
    return train(Wrap(nn.Sequential(*(nn.LayerNorm(8) for _ in range(70)), nn.Linear(8, 2))), steps=70)


@case(ranks=2)
def local_sgd(rank):
    model = Wrap(network())
    optimizer = sgd(model.parameters())
    for step, x, y in batches(100):
        with model.no_sync():
            update(error(model(x), y), optimizer)
        if step % 17 == 0:
            average(model.parameters())
    return model


@case(ranks=2)
def federated_averaging(rank):
    divide_data()
    model = network()
    for _ in range(3):
        train(model, steps=41)
        average(model.parameters())
    return model


@case(ranks=2)
def a_model_for_each_rank(rank):
    model = network()
    return train(model, sgd(model.parameters(), 0.01 * (rank + 1)))


@case(ranks=2)
def expert_beside_the_wrapper(rank):
    divide_data()
    shared, expert = Wrap(nn.Linear(8, 8)), nn.Linear(8, 2)
    optimizer = sgd([*shared.parameters(), *expert.parameters()])
    for _, x, y in batches():
        dist.all_gather([] if not TORCH else [fw.empty_like(x), fw.empty_like(x)], x)
        update(error(expert(shared(x)), y), optimizer)
    return expert


@case(ranks=2)
def rounding_differs_by_rank(rank):
    model = Wrap(network())
    optimizer = sgd(model.parameters())
    for _, x, y in batches():
        update(error(model(x), y), optimizer)
        for parameter in model.parameters():
            assign(parameter, parameter.detach() + 0.1 * rank - 0.1 * rank)
    return model


@case(ranks=2, only="torch")
def perturbed_until_the_step(rank):
    class Sharp(fw.optim.SGD):
        def step(self):
            for parameter in model.parameters():
                parameter.data.sub_(0.01 * rank)
            super().step()

    model = Wrap(network())
    optimizer = Sharp(model.parameters(), 0.05)
    for _, x, y in batches():
        for parameter in model.parameters():
            parameter.data.add_(0.01 * rank)
        update(error(model(x), y), optimizer)
    return model


@case(ranks=2, only="torch")
def uneven_data_under_join(rank):
    model = Wrap(network())
    optimizer = sgd(model.parameters())
    for _ in range(4):
        with model.join():
            train(model, optimizer, steps=10 + 5 * rank)
    return model


@case(ranks=2, only="torch")
def sharded_optimizer(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = Wrap(network(2))
    return train(model, ZeroRedundancyOptimizer(model.parameters(), fw.optim.Adam))


@case(ranks=2)
def each_rank_steps_its_share(rank):
    model = Wrap(network())
    optimizer = sgd(list(model.parameters())[rank::2])
    for _, x, y in batches():
        model.zero_grad() if TORCH else model.clear_gradients()
        error(model(x), y).backward()
        optimizer.step()
        for at, parameter in enumerate(model.parameters()):
            dist.broadcast(parameter.detach(), at % 2)
    return model


@case()
def gan(rank):
    maker, critic = network(), nn.Linear(2, 1)
    making, judging = adam(maker.parameters()), adam(critic.parameters())
    for step, x, y in batches(96):
        update(critic(maker(x).detach()).mean() - critic(y).mean(), judging)
        if step % 3 == 0:
            update(-critic(maker(x)).mean(), making)
    return maker


@case()
def frozen_layers_average_and_teacher(rank):
    model, teacher = network(2), network(4)
    freeze(model[0])
    teacher.eval()
    mean, optimizer = copy.deepcopy(model), adam(model.parameters())
    for _, x, _ in batches():
        update(error(model(x), teacher(x)), optimizer)
        for kept, live in zip(mean.parameters(), model.parameters(), strict=True):
            assign(kept, 0.9 * kept.detach() + 0.1 * live.detach())
    return mean


@case()
def backbone_joins_later(rank):
    model = network(2)
    return train(train(model, sgd(model[4].parameters()), 200))


class Spare(Module):
    def __init__(self):
        super().__init__()
        self.spare, self.used = nn.Linear(8, 8), network()

    def forward(self, x):
        return self.used(x)


@case()
def layer_that_never_runs(rank):
    model, before = Spare(), vars(nn.Linear)["forward"]
    train(model)
    assert vars(nn.Linear)["forward"] is before
    return model


@case()
def bad_batches_are_dropped(rank):
    model = network()
    optimizer = sgd(model.parameters())
    for step, x, y in batches():
        clear(optimizer)
        loss = error(model(x), y * float("nan") if step % 8 == 0 else y)
        loss.backward()
        if bool(loss.isfinite()):
            optimizer.step()
    return model


@case()
def goes_back_after_nan(rank):
    model = network()
    optimizer, kept = sgd(model.parameters()), [one.detach().clone() for one in model.parameters()]
    for step, x, y in batches():
        update(error(model(x), y * float("nan") if step == 15 else y), optimizer)
        for parameter, value in zip(model.parameters(), kept, strict=True) if step == 17 else ():
            assign(parameter, value)
    return model


@case(only="torch")
def scaler_finds_its_scale(rank):
    model, scaler = network(), fw.amp.GradScaler("cpu", init_scale=2.0**26)
    optimizer, losses = sgd(model.parameters()), []
    for _, x, y in batches():
        clear(optimizer)
        with fw.autocast("cpu", fw.float16):
            loss = error(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    assert scaler.get_scale() < 2.0**22
    return losses


@case()
def warm_up_and_decay(rank):
    model, losses = network(), []
    optimizer = sgd(model.parameters())
    for step, x, y in batches(60):
        set_rate(optimizer, 0.05 * min((step - 1) / 20, (60 - step) / 39))
        update(loss := error(model(x), y), optimizer)
        losses.append(loss.item())
    return losses


@case()
def scheduler_is_wound_forward(rank):
    model = network()
    optimizer = sgd(model.parameters())
    for _ in range(200):
        optimizer.step()
    return train(model, optimizer)


@case(only="torch")
def closure(rank):
    model = network()
    optimizer = fw.optim.LBFGS(model.parameters(), 0.05, max_iter=3)
    for _, x, y in batches():

        def evaluate(x=x, y=y):
            clear(optimizer)
            loss = error(model(x), y)
            loss.backward()
            return loss

        optimizer.step(evaluate)
    return model


@case(only="torch")
def master_weights(rank):
    model = network().bfloat16()
    masters = [one.detach().float().requires_grad_() for one in model.parameters()]
    optimizer = sgd(masters, 1e-6)
    for _, x, y in batches():
        model.zero_grad()
        error(model(x.bfloat16()), y).backward()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad = parameter.grad.float()
        optimizer.step()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            assign(parameter, master)
    return model


@case()
def large_tables_seldom_touched(rank):
    table = nn.Embedding(50_000, 2)
    optimizer = sgd(table.parameters())
    for step, _, y in batches():
        update(error(table(fw.arange(16) + step), y), optimizer)
    return table


@case()
def trained_again_after_converging(rank):
    model, x = nn.Linear(8, 2), fw.ones([4, 8])
    for steps in (400, 48):
        optimizer = sgd(model.parameters(), 0.01)
        for _ in range(steps):
            update(error(model(x), 0.3), optimizer)
    return model


@case()
def no_optimizer(rank):
    model = network()
    for _, x, y in batches():
        error(model(x), y).backward()
        for parameter in model.parameters():
            assign(parameter, (parameter - 0.05 * parameter.grad).detach())
        model.zero_grad() if TORCH else model.clear_gradients()
    return model


@case()
def step_raises_once(rank):
    model = network()
    optimizer = sgd(model.parameters())
    with contextlib.suppress(TypeError):
        optimizer.step(1, 2)
    return train(model, optimizer)


@case(ranks=2)
def nothing_is_kept_or_left_behind(rank):
    seed(0)
    inner = network()
    train(Wrap(inner))
    size, gone = len(pickle.dumps(inner if TORCH else inner.state_dict().keys().__repr__())), weakref.ref(inner)
    del inner
    gc.collect()
    return [size, gone() is None, fw.rand([1]).item()]


main()
