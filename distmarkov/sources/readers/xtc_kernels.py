"""Kernels that locate and decode XTC frames in a byte buffer.

The usual C decoder does not validate its input, so a damaged file crashes the process, and it holds the GIL.
This decoder validates every step, runs in threads, and stops at the last selected atom.

A frame is a header of big-endian 32-bit words followed by a bit stream. Coordinates are integers (nm times a scale).
An atom is encoded relative to the frame's bounding box, and may be followed by a run of atoms that are each encoded
as a small delta from the previous one. The three integers of an atom are packed as one mixed-radix number.
"""

import numpy as np

from distmarkov.arrays import Array
from distmarkov.jit import compile_kernel

MAGIC, MAGIC_LARGE = 1995, 2023  # a frame with MAGIC_LARGE has a 64-bit byte count
MAX_UNCOMPRESSED_ATOMS = 9

# The radix of a delta that is packed in n bits, about 2 ** (n / 3). The format defines the values.
_RADICES = np.array(
    [0] * 9
    + [8, 10, 12, 16, 20, 25, 32, 40, 50, 64, 80, 101, 128, 161, 203, 256, 322, 406, 512, 645, 812, 1024, 1290]
    + [1625, 2048, 2580, 3250, 4096, 5060, 6501, 8192, 10321, 13003, 16384, 20642, 26007, 32768, 41285, 52015]
    + [65536, 82570, 104031, 131072, 165140, 208063, 262144, 330280, 416127, 524287, 660561, 832255, 1048576]
    + [1321122, 1664510, 2097152, 2642245, 3329021, 4194304, 5284491, 6658042, 8388607, 10568983, 13316085, 16777216]
)
_INVERSE_RADICES = 1 / np.maximum(_RADICES, 1)
_MAX_EXACT_BITS = 48  # up to this width, a floating-point product gives the exact integer quotient


@compile_kernel
def _read_int64(data: Array, offset: int) -> int:
    value = 0
    for i in range(8):
        value = (value << 8) | int(data[np.uint64(offset) + np.uint64(i)])
    return value


@compile_kernel
def _read_int32(data: Array, offset: int) -> int:
    return _read_int64(data, offset) >> 32


@compile_kernel
def _read_bits(data: Array, position: int, count: int) -> int:
    return (_read_int64(data, position >> 3) >> (64 - (position & 7) - count)) & ((1 << count) - 1)


@compile_kernel
def _swap_bytes(bits: int, count: int) -> int:
    """Return the value of up to 56 bits that are stored low byte first, with the incomplete byte last."""
    extra_bits = count & 7
    full_bytes = (bits >> extra_bits) << (56 - count + extra_bits)
    value = 0
    for i in range(7):
        value |= ((full_bytes >> (48 - 8 * i)) & 255) << (8 * i)
    return value | ((bits & ((1 << extra_bits) - 1)) << (count - extra_bits))


@compile_kernel
def _unpack_digits(value: int, ny: int, nz: int, inverse_ny: float, inverse_nz: float) -> tuple[int, int, int]:
    """Return the digits (x, y, z) of ``value = (x * ny + y) * nz + z``, which has up to `_MAX_EXACT_BITS` bits."""
    quotient = int((value + 0.5) * inverse_nz)
    x = int((quotient + 0.5) * inverse_ny)
    return x, quotient - x * ny, value - quotient * nz


@compile_kernel
def _unpack_long_digits(head: int, tail: int, count: int, ny: int, nz: int) -> tuple[int, int, int]:
    """Return the digits of `count` bits, up to 72, by long division. `head` has the first 32, and `tail` the rest."""
    high_word = _swap_bytes(tail, count - 32)
    value = ((high_word % nz) << 32) | _swap_bytes(head, 32)
    quotient = ((high_word // nz) << 32) + value // nz
    return quotient // ny, quotient % ny, value % nz


@compile_kernel
def _get_bit_length(value: int) -> int:
    length = 0
    while value >> length:
        length += 1
    return length


@compile_kernel
def find_frames(data: Array, size: int, n_atoms: int, offsets: Array) -> tuple[int, bool]:
    """Fill `offsets` with the start of each frame, then the end of the last one, which may exceed `size`.

    Return the number of frames whose headers are in ``data[:size]``, and whether an invalid header follows them.
    """
    count, offset = 0, 0
    offsets[0] = 0
    while count + 1 < len(offsets) and offset + (56 if n_atoms <= MAX_UNCOMPRESSED_ATOMS else 92) <= size:
        magic, header_atoms = _read_int32(data, offset), _read_int32(data, offset + 4)
        if magic not in (MAGIC, MAGIC_LARGE) or header_atoms != n_atoms or _read_int32(data, offset + 52) != n_atoms:
            return count, True
        if n_atoms <= MAX_UNCOMPRESSED_ATOMS:
            offset += 56 + 12 * n_atoms
        else:
            if magic == MAGIC_LARGE and offset + 96 > size:
                break
            n_bytes = _read_int32(data, offset + 88) if magic == MAGIC else _read_int64(data, offset + 88)
            if not 0 < n_bytes <= 16 * n_atoms:
                return count, True
            offset += (92 if magic == MAGIC else 96) + (n_bytes + 3) // 4 * 4
        count += 1
        offsets[count] = offset
    return count, False


@compile_kernel
def _decode_frame(data: Array, offset: int, n_atoms: int, atom_stop: int, output: Array) -> bool:
    """Write the atoms before `atom_stop`, and up to ten more, to `output`. Return whether the frame is valid."""
    x0, y0, z0 = _read_int32(data, offset + 60), _read_int32(data, offset + 64), _read_int32(data, offset + 68)
    x1, y1, z1 = _read_int32(data, offset + 72), _read_int32(data, offset + 76), _read_int32(data, offset + 80)
    nx, ny, nz = x1 - x0 + 1, y1 - y0 + 1, z1 - z0 + 1
    delta_bits = _read_int32(data, offset + 84)
    is_large = _read_int32(data, offset) == MAGIC_LARGE
    position = 8 * (offset + (96 if is_large else 92))
    end = position + 8 * _read_int32(data, offset + (92 if is_large else 88))
    if min(nx, ny, nz) < 1:
        return False
    has_separate_axes = (nx | ny | nz) > 0xFFFFFF
    x_bits, y_bits, z_bits = _get_bit_length(nx), _get_bit_length(ny), _get_bit_length(nz)
    if has_separate_axes:
        atom_bits = x_bits + y_bits + z_bits
    else:  # the bit length of nx * ny * nz, which can exceed 64
        low_word = (nx * ny & 0xFFFFFFFF) * nz
        high_word = (nx * ny >> 32) * nz + (low_word >> 32)
        atom_bits = 32 + _get_bit_length(high_word) if high_word else _get_bit_length(low_word)
    inverse_ny, inverse_nz = 1 / ny, 1 / nz
    atom = run_length = sign_bits = 0  # sign_bits becomes negative if an atom is outside the bounding box
    while atom < atom_stop:
        if has_separate_axes:
            x, y = _read_bits(data, position, x_bits), _read_bits(data, position + x_bits, y_bits)
            z = _read_bits(data, position + x_bits + y_bits, z_bits)
        elif atom_bits <= _MAX_EXACT_BITS:
            value = _swap_bytes(_read_bits(data, position, atom_bits), atom_bits)
            x, y, z = _unpack_digits(value, ny, nz, inverse_ny, inverse_nz)
        else:
            head, tail = _read_bits(data, position, 32), _read_bits(data, position + 32, atom_bits - 32)
            x, y, z = _unpack_long_digits(head, tail, atom_bits, ny, nz)
        position += atom_bits
        sign_bits |= (nx - 1 - x) | (ny - 1 - y) | (nz - 1 - z)
        run_code, delta_bits_change = _read_bits(data, position, 6), 0
        position += 1
        if run_code >= 32:
            run_length, delta_bits_change = (run_code - 32) // 3, (run_code - 32) % 3 - 1
            position += 5
        # The first two atoms of a run are stored swapped, which compresses water better.
        row = np.uint64(atom + 1 if run_length else atom)  # unsigned, so that numba omits the negative-index check
        output[row, 0], output[row, 1], output[row, 2] = x + x0, y + y0, z + z0
        if run_length:
            if not 9 <= delta_bits < len(_RADICES):
                return False
            radix, inverse = _RADICES[delta_bits], _INVERSE_RADICES[delta_bits]
            for k in range(run_length):
                if delta_bits <= _MAX_EXACT_BITS:
                    value = _swap_bytes(_read_bits(data, position, delta_bits), delta_bits)
                    dx, dy, dz = _unpack_digits(value, radix, radix, inverse, inverse)
                else:
                    head, tail = _read_bits(data, position, 32), _read_bits(data, position + 32, delta_bits - 32)
                    dx, dy, dz = _unpack_long_digits(head, tail, delta_bits, radix, radix)
                position += delta_bits
                x, y, z = x + dx - (radix >> 1), y + dy - (radix >> 1), z + dz - (radix >> 1)
                sign_bits |= x | y | z | (nx - 1 - x) | (ny - 1 - y) | (nz - 1 - z)
                row = np.uint64(atom + k + 1 if k else atom)
                output[row, 0], output[row, 1], output[row, 2] = x + x0, y + y0, z + z0
        atom += run_length + 1
        delta_bits += delta_bits_change
        if sign_bits < 0 or position > end:
            return False
    return atom < n_atoms or (atom == n_atoms and end - position < 8)


@compile_kernel
def decode_frames(data: Array, offsets: Array, scales: Array, n_atoms: int, atoms: Array, xyz: Array) -> int:
    """Fill `xyz` (frames, atoms, 3) from the frames at `offsets`. Return the number before the first invalid frame.

    `data` must extend 128 bytes past each frame, since a run is read before it is validated.
    """
    atom_stop = atoms.max() + 1
    integer_xyz = np.empty((atom_stop + 11, 3), np.int32)
    for frame in range(len(offsets)):
        if not _decode_frame(data, offsets[frame], n_atoms, atom_stop, integer_xyz):
            return frame
        for i in range(len(atoms)):
            for axis in range(3):
                xyz[frame, i, axis] = np.float32(integer_xyz[np.uint64(atoms[i]), axis]) * scales[frame]
    return len(offsets)
