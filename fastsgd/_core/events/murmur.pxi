# Austin Appleby's MurmurHash3_x86_32. Blocks are little-endian on every platform.

cdef inline uint32_t rotate_left(uint32_t word, int bit_count) noexcept nogil:
    return word << bit_count | word >> (32 - bit_count)


cdef inline uint32_t mix_block(uint32_t block) noexcept nogil:
    return rotate_left(block * 0xCC9E2D51U, 15) * 0x1B873593U


cdef inline uint32_t absorb_block(uint32_t state, uint32_t block) noexcept nogil:
    return rotate_left(state ^ mix_block(block), 13) * 5U + 0xE6546B64U


cdef inline uint32_t load_block(const uint8_t* data) noexcept nogil:
    return data[0] | data[1] << 8 | data[2] << 16 | <uint32_t>data[3] << 24


cdef inline uint64_t load_padded_tail(const uint8_t* data, size_t size) noexcept nogil:
    """Load `size` bytes, followed by arbitrary ones. `data[size]` must be readable."""
    cdef const uint8_t* rest = data + (size & 4)
    cdef const uint8_t* blocks[2]
    # An index, since gcc would compile a conditional expression to a branch.
    blocks[0], blocks[1] = b"\0\0\0\0", data
    cdef uint64_t word = rest[0] | rest[size & 3 != 0] << 8 | rest[size & 2] << 16
    return load_block(blocks[size >> 2]) | word << 8 * (size & 4)


cdef inline uint64_t load_word(const uint8_t* data) noexcept nogil:
    return load_block(data) | <uint64_t>load_block(data + 4) << 32


cdef inline uint64_t load_tail(
    const uint8_t* data, size_t size, size_t readable_size
) noexcept nogil:
    """Load `size` bytes, followed by arbitrary ones, for a `size` below 8."""
    cdef uint64_t word = 0
    cdef size_t i
    if readable_size >= 8:
        return load_word(data)
    if readable_size > size:
        return load_padded_tail(data, size)
    for i in range(size):
        word |= <uint64_t>data[i] << 8 * i
    return word


cdef inline uint32_t finish_hash(
    uint32_t state, uint64_t tail, size_t size
) noexcept nogil:
    """Absorb the last `size % 8` bytes, and mix the state."""
    cdef uint32_t block_mask = -<uint32_t>(size >> 2 & 1)
    tail &= (<uint64_t>1 << 8 * (size & 7)) - 1
    # A tail of four bytes or more starts with a whole block.
    state ^= (state ^ absorb_block(state, <uint32_t>tail)) & block_mask
    state ^= mix_block(<uint32_t>(tail >> (32 & block_mask))) ^ <uint32_t>size
    state = (state ^ state >> 16) * 0x85EBCA6BU
    state = (state ^ state >> 13) * 0xC2B2AE35U
    return state ^ state >> 16


cdef uint32_t hash_bytes(
    const char* text, size_t size, size_t readable_size, uint32_t seed
) noexcept nogil:
    """Hash `size` bytes. Reading past them avoids branches on unpredictable sizes."""
    cdef const uint8_t* data = <const uint8_t*>text
    cdef uint32_t state = seed
    cdef size_t i, tail_start = size & ~<size_t>7
    for i in range(0, tail_start, 8):
        state = absorb_block(state, load_block(data + i))
        state = absorb_block(state, load_block(data + i + 4))
    return finish_hash(
        state, load_tail(data + tail_start, size & 7, readable_size - tail_start), size
    )
