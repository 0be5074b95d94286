"""A particle-mesh simulation of dark matter, written for one device.

Nothing here refers to autopm, device meshes or halos. There is one particle per cell, and positions are in cells.
Time is the scale factor `a`, and the universe is flat.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

START = 0.1  # the scale factor of the initial conditions
CORNERS = np.array(list(itertools.product((0, 1), repeat=3)), np.int32)


class Universe(NamedTuple):
    """The box and the cosmological parameters.

    Attributes:
        box: The side of the box, in Mpc/h.
        omega_m: Today's density of matter, as a fraction of the critical density.
        h: The Hubble constant, in units of 100 km/s/Mpc.
        sigma8: Today's linear rms density contrast in spheres of radius 8 Mpc/h.
        tilt: The spectral index of the primordial power spectrum.
    """

    box: float = 200.0
    omega_m: float = 0.31
    h: float = 0.68
    sigma8: float = 0.81
    tilt: float = 0.965


class Particles(NamedTuple):
    """The state of the simulation.

    Attributes:
        position: In cells, with shape (n, n, n, 3).
        momentum: a³ E dx/da, with the same shape.
    """

    position: Array
    momentum: Array


# Linear theory


def expansion_rate(universe: Universe, a: Array) -> Array:
    """E(a): the Hubble rate relative to today's."""
    return jnp.sqrt(universe.omega_m / a**3 + 1 - universe.omega_m)


def growth(universe: Universe, a: ArrayLike) -> Array:
    """The linear growth factor D(a), normalised to equal `a` at early times."""
    earlier = a * (jnp.arange(64) + 0.5) / 64
    integral = a * jnp.mean((earlier * expansion_rate(universe, earlier)) ** -3)
    return 2.5 * universe.omega_m * expansion_rate(universe, jnp.asarray(a)) * integral


def growth_momentum(universe: Universe, a: ArrayLike) -> Array:
    """The momentum of a particle that is displaced by `growth`: a³ E dD/da."""
    return universe.omega_m * (2.5 - 1.5 * growth(universe, a) / a) / expansion_rate(universe, jnp.asarray(a))


def linear_power(universe: Universe, k: Array) -> Array:
    """Today's linear spectrum in (Mpc/h)³ at `k` in h/Mpc, with the BBKS transfer function."""

    def shape(k: Array) -> Array:
        q = jnp.maximum(k, 1e-6) / (universe.omega_m * universe.h)
        damping = (1 + 3.89 * q + (16.1 * q) ** 2 + (5.46 * q) ** 3 + (6.71 * q) ** 4) ** -0.25
        return k**universe.tilt * (jnp.log1p(2.34 * q) / (2.34 * q) * damping) ** 2

    x = jnp.geomspace(0.02, 80.0, 128)  # k times 8 Mpc/h
    sphere = 3 * (jnp.sin(x) - x * jnp.cos(x)) / x**3
    variance = jnp.trapezoid((x / 8) ** 3 * shape(x / 8) * sphere**2, jnp.log(x)) / (2 * jnp.pi**2)
    return universe.sigma8**2 / variance * shape(k)


# Fields


def wavevectors(n: int) -> tuple[Array, Array, Array]:
    """The components of k in radians per cell, shaped to broadcast against a real FFT."""
    k, half = 2 * jnp.pi * jnp.fft.fftfreq(n), 2 * jnp.pi * jnp.fft.rfftfreq(n)
    return k[:, None, None], k[None, :, None], half[None, None, :]


def k_squared(n: int) -> Array:
    kx, ky, kz = wavevectors(n)
    return kx**2 + ky**2 + kz**2


def potential(modes: Array) -> Array:
    """Solves Poisson's equation in Fourier space."""
    k2 = k_squared(len(modes))
    return jnp.where(k2 > 0, -modes / jnp.where(k2 > 0, k2, 1), 0)


def to_real(modes: Array) -> Array:
    return jnp.fft.irfftn(modes, (len(modes),) * 3)


def gravity(modes: Array) -> list[Array]:
    """The three components of the gravitational field of a density, which is given in Fourier space.

    The gradient uses fourth-order differences, which do not ring as a spectral derivative would.
    """
    slopes = [(8 * jnp.sin(k) - jnp.sin(2 * k)) / 6 for k in wavevectors(len(modes))]
    return [to_real(-1j * slope * potential(modes)) for slope in slopes]


# Between particles and cells


def cloud(position: Array, n: int) -> tuple[tuple[Array, ...], Array]:
    """Cloud-in-cell weights: the eight cells around each particle, and its share in each."""
    corner = jnp.floor(position)[..., None, :] + CORNERS
    share = 1 - jnp.abs(position[..., None, :] - corner)
    cell = corner.astype(jnp.int32) % n
    return (cell[..., 0], cell[..., 1], cell[..., 2]), share[..., 0] * share[..., 1] * share[..., 2]


def paint(position: Array) -> Array:
    """The density on the grid, in particles per cell."""
    n = len(position)
    cells, shares = cloud(position, n)
    return jnp.zeros((n, n, n), position.dtype).at[cells].add(shares)


def read(field: Array, position: Array) -> Array:
    """Interpolates a field at the particles' positions."""
    cells, shares = cloud(position, len(field))
    return (field[cells] * shares).sum(-1)


# The simulation


def linear_modes(key: Array, universe: Universe, n: int) -> Array:
    """A Gaussian density contrast in Fourier space, as linear theory would have it today."""
    return coloured(jax.random.normal(key, (n, n, n)), universe)


def coloured(white_noise: Array, universe: Universe) -> Array:
    """The Fourier modes of white noise, scaled to have today's linear power spectrum."""
    cell, k2 = universe.box / len(white_noise), k_squared(len(white_noise))
    # The mean is set to zero afterwards: the root of a power of zero would have a derivative of NaN.
    power = linear_power(universe, jnp.sqrt(jnp.where(k2 > 0, k2, 1)) / cell)
    return jnp.fft.rfftn(white_noise) * jnp.where(k2 > 0, jnp.sqrt(power / cell**3), 0)


def initial_conditions(key: Array, universe: Universe, n: int) -> Particles:
    return displaced(linear_modes(key, universe, n), universe)


def displaced(today: Array, universe: Universe) -> Particles:
    """A lattice, displaced by second-order Lagrangian perturbation theory to the time `START`."""
    n, modes = len(today), today * growth(universe, START) / growth(universe, 1.0)
    k = wavevectors(n)

    def tide(i: int, j: int) -> Array:
        return to_real(k[i] * k[j] * potential(modes))

    source = sum(tide(i, i) * tide(j, j) - tide(i, j) ** 2 for i, j in [(0, 1), (0, 2), (1, 2)])
    first = jnp.stack(gravity(modes), axis=-1)
    second = 3 / 7 * jnp.stack(gravity(jnp.fft.rfftn(source)), axis=-1)
    lattice = jnp.stack(jnp.meshgrid(*[jnp.arange(n) + 0.5] * 3, indexing="ij"), axis=-1)
    rate = growth_momentum(universe, START) / growth(universe, START)
    return Particles(lattice + first + second, rate * (first + 2 * second))


def step(particles: Particles, universe: Universe, a0: ArrayLike, a1: ArrayLike) -> Particles:
    """One drift-kick-drift step from `a0` to `a1`. Its factors give exact linear growth at any step size."""
    position, momentum = particles
    before, midway, after = (growth(universe, a) for a in (a0, (a0 + a1) / 2, a1))
    old, new = growth_momentum(universe, a0), growth_momentum(universe, a1)
    position += momentum * ((midway - before) / old)
    fields = gravity(jnp.fft.rfftn(paint(position)))
    momentum += jnp.stack([read(field, position) for field in fields], axis=-1) * ((new - old) / midway)
    position += momentum * ((after - midway) / new)
    return Particles(position, momentum)


def power_spectrum(modes: Array, universe: Universe, bins: int = 16) -> tuple[Array, Array]:
    """The mean wavenumber and the power in shells, from the box's fundamental to the Nyquist frequency."""
    n = len(modes)
    k, cell = jnp.sqrt(k_squared(n)), universe.box / n
    edges = 2 * np.pi / n * np.array([0.5, *np.unique(np.geomspace(1, max(n // 2, 1), bins).round()) + 0.5])
    shell = jnp.digitize(k, edges).ravel()
    # A real FFT keeps one of each pair of modes, except in its first plane.
    count = jnp.broadcast_to(jnp.where(wavevectors(n)[2] > 0, 2.0, 1.0), k.shape)

    def total(values: Array) -> Array:
        return jnp.bincount(shell, values.ravel(), length=len(edges) + 1)[1:-1]

    power = jnp.abs(modes / float(n) ** 1.5) ** 2 * cell**3
    return total(count * k / cell) / total(count), total(count * power) / total(count)


def simulate(
    key: Array, universe: Universe, n: int, steps: int = 10, report: Callable[[Any], None] | None = None
) -> dict[str, Array]:
    """Runs from a random key to today's density. `report` is called on the host with the number of steps done."""
    times = jnp.linspace(START, 1.0, steps + 1)

    def advance(particles: Particles, i: Array) -> tuple[Particles, None]:
        if report:
            jax.debug.callback(report, i)
        return step(particles, universe, times[i], times[i + 1]), None

    particles, _ = jax.lax.scan(advance, initial_conditions(key, universe, n), jnp.arange(steps))
    density = paint(particles.position)
    k, power = power_spectrum(jnp.fft.rfftn(density - 1), universe)
    _, linear = power_spectrum(linear_modes(key, universe, n), universe)
    return {
        "density": density,
        "mean": density.mean(),
        "slice": density[:, :, : max(n // 10, 1)].mean(-1),
        "k": k,
        "power": power,
        "linear_power": linear,
    }


def build(n: int) -> tuple[Callable[..., dict[str, Array]], tuple[Array, Universe]]:
    """A function and its arguments, for `autopm plan`."""
    return lambda key, universe: simulate(key, universe, n), (jax.random.key(0), Universe())
