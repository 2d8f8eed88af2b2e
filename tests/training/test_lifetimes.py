"""The checks keep nothing of the script's alive, not even until the next collection of garbage."""


def test_the_variables_of_a_step_go_when_it_returns(jobs):
    body = """
    import gc, weakref
    from _firstfault_witness.training import clock
    model = fw.nn.parallel.DistributedDataParallel(fw.nn.Linear(4, 4))
    optimizer, glances = fw.optim.SGD(model.parameters(), 0.1), threading.Semaphore(0)
    clock.at_glance.add(glances.release)
    def step(batches, pause):
        (batch,) = next(batches)
        optimizer.zero_grad()
        loss = model(batch).sum()
        loss.backward()
        optimizer.step()
        while glances.acquire(blocking=False): pass
        for _ in range(pause): glances.acquire()
        return weakref.ref(batch), weakref.ref(loss)
    batches = iter(fw.utils.data.DataLoader(fw.utils.data.TensorDataset(fw.randn(20, 4))))
    step(batches, 0)  # torch's first step leaves cycles of its own
    gc.disable()
    references = [reference for number in range(19) for reference in step(batches, 2 * (number == 9))]
    for _ in range(2): glances.acquire()
    print([at for at, reference in enumerate(references) if reference() is not None])
    """
    job = jobs.launch(body, ranks=1, framework="torch").wait()

    assert (job.code, job.out) == (0, "[]\n"), job.err
