"""Scripts that drive the witness's own clock, and so train without the seconds that a framework takes to import."""

DRIVER = """
    def train(steps, nan_since=None, send=True):
        from _firstfault_witness import link
        from _firstfault_witness.training import clock

        clock.start()
        for _ in range(steps):
            clock.tick()
        if send:
            clock.send()
        if nan_since:
            link.send("numerics", {"loss": {"since": nan_since, "latest": clock.state.steps, "value": "NaN"}})
"""
NAN = "numerics.loss-turned-nan"
ANNOUNCED = f"firstfault: finding {NAN}: "


def found(verdict):
    return [(finding["id"], finding["rank"], finding["step"]) for finding in verdict["findings"]]
