"""Small functions that show how a runtime treats threads, transfers and memory."""

import functools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import dimc
import dimc.frontend as rf
from tests.support.suite import Suite, assert_rows, batch, floats, other, random_rows, time

feat = rf.Dim(4, name="feat")
counter = rf.Module()
counter.total = rf.Parameter([feat])
suite = Suite(counter)


@suite.export
def mixed(x=floats(batch, time, feat), y=floats(batch, other)):
    positive, _ = rf.masked_select(y, mask=y > 0, dims=[other])
    return {"twice": x * 2, "sums": rf.reduce_sum(x, axis=time), "positive": positive}


@suite.export
def same(x=floats(batch)):
    return x


@suite.export
def outer(x=floats(batch), y=floats(rf.Dim(name="columns"))):
    return rf.combine_bc(x, "mul", y)


@suite.export
def add(x=floats(feat)):
    counter.total.assign_add(x)
    return counter.total


@functools.cache
def compiled(target):
    return dimc.compile(suite.exports, target=target, weights=suite.weights)


def inputs(seed=0):
    return {"x": random_rows([3, 0, 5], 4, seed=seed), "y": random_rows([4, 2, 7], seed=seed)}


def check_mixed(result, x, y):
    assert_rows(result.rows("twice"), [row * 2 for row in x])
    assert_rows(result["sums"], [row.sum(0) for row in x])
    assert_rows(result.rows("positive"), [row[row > 0] for row in y])


def check_same(model, size):
    x = np.arange(size // 4, dtype=np.float32)
    assert np.array_equal(model.same(x=x)["output"], x)


def on_a_new_thread(function, *arguments, **options):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments, **options).result()


def run_script(code, *arguments, **variables):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=True)
