// Global memory as the kernel sees it: a few rows at a time, each time from a new 64-bit base.
#pragma once

#include "pipelines/config.hpp"
#include "pipelines/panel_gemm.hpp"

namespace sparge::attention {

// The compiler does some scalar arithmetic on the vector unit, and then loops over the lanes to use
// the result in a buffer descriptor. This stops it, and costs nothing otherwise.
CK_TILE_DEVICE int scalar(int value) { return __builtin_amdgcn_readfirstlane(value); }

// Up to 128 rows. The hardware checks every access against `extent`, so rows that are missing are
// never touched and read as zero.
struct Rows {
    char* data;
    int pitch;  // bytes from row to row
    int extent; // bytes from `data` to the end of the last row

    CK_TILE_DEVICE Rows from(int row, int byte) const {
        const int offset = row * pitch + byte;
        return {data + uint32_t(offset), pitch, ck::max(scalar(extent - offset), 0)};
    }

    template <int N>
    CK_TILE_DEVICE Words<N> load(int offset) const {
        return ck::bit_cast<Words<N>>(ck::amd_buffer_load_impl<int32_t, N>(buffer(), offset, 0));
    }

    // gfx950 only. Lane l's N words go to `target + 4 N l`. Were this a builtin, the compiler would
    // wait for all loads before any read of LDS. So it knows nothing of it: the caller counts the
    // loads, and the no-op covers the wait states after a write to M0 or to the descriptor.
    template <int N = 4>
    CK_TILE_DEVICE void load_to_lds(int offset, LdsByte* target) const {
        static_assert(N == 1 || N == 4);
        Words<4> descriptor = buffer();
#pragma unroll
        for (int word = 0; word < 4; ++word) {
            descriptor[word] = scalar(descriptor[word]);
        }
        asm volatile("s_nop 4\n"
                     ".if %3 == 1\n buffer_load_dword %0, %1, 0 offen lds\n"
                     ".else\n buffer_load_dwordx4 %0, %1, 0 offen lds\n"
                     ".endif"
                     :
                     : "v"(offset), "s"(descriptor), "{m0}"(scalar(uintptr_t(target))), "n"(N)
                     : "memory");
    }

    CK_TILE_DEVICE void store(int offset, Words<4> words) const {
        using Buffer = ck::thread_buffer<int32_t, 4>;
        ck::amd_buffer_store_impl<int32_t, 4>(ck::bit_cast<Buffer>(words), buffer(), offset, 0);
    }

    CK_TILE_DEVICE Words<4> buffer() const { return ck::make_wave_buffer_resource(data, extent); }
};

// One head of an operand, cut into blocks of [Height, Width]. The last may have fewer rows.
template <class T, int Height, int Width>
class Blocks {
public:
    CK_TILE_DEVICE Blocks(const AttentionOperand& operand, int batch, int head, int rows)
        : data_(reinterpret_cast<char*>(static_cast<T*>(operand.data) +
                                        batch * operand.batch_stride + head * operand.head_stride)),
          pitch_(operand.token_stride * sizeof(T)), last_(uint32_t(rows - 1) / Height),
          whole_extent_(extent_of(Height)), last_extent_(extent_of(rows - last_ * Height)) {
        if constexpr (kGfx950) { // or every address that follows from it may take vector registers
            const auto halves = ck::bit_cast<Words<2>>(data_);
            data_ = ck::bit_cast<char*>(Words<2>{scalar(halves[0]), scalar(halves[1])});
        }
    }

    // A negative number gives no rows. Their address is still a real one, because the top bits of
    // a wild address would land in the other fields of a buffer descriptor.
    CK_TILE_DEVICE Rows operator[](int block) const {
        const int extent = block == last_ ? last_extent_ : whole_extent_;
        const uint64_t offset = uint64_t{uint32_t(ck::max(block, 0))} * uint32_t(Height * pitch_);
        return {data_ + offset, pitch_, scalar(block < 0 ? 0 : extent)};
    }

    CK_TILE_DEVICE int pitch() const { return pitch_; }

private:
    CK_TILE_DEVICE int extent_of(int rows) const { return (rows - 1) * pitch_ + Width * sizeof(T); }

    char* data_;
    int pitch_;
    int last_;
    int whole_extent_;
    int last_extent_;
};

// A load that is the same for all lanes, from memory that no running kernel writes. It goes through
// the scalar cache, and so does not disturb the count of the K and V loads in flight.
template <class T>
CK_TILE_DEVICE T load_uniform(const T* address) {
    return *(const __attribute__((address_space(4))) T*)address;
}

// The same for a struct of 32-bit fields.
template <class T>
CK_TILE_DEVICE T load_uniform_record(const T* address) {
    int32_t words[sizeof(T) / 4];
#pragma unroll
    for (uint32_t i = 0; i < sizeof(T) / 4; ++i) {
        words[i] = load_uniform(reinterpret_cast<const int32_t*>(address) + i);
    }
    return __builtin_bit_cast(T, words);
}

// Byte `first + lane` of an array, or 0 past its end.
CK_TILE_DEVICE uint8_t load_lane_byte(const uint8_t* bytes, int first, int length) {
    const auto buffer = ck::make_buffer_view<ck::address_space_enum::global>(bytes, length);
    return buffer.get<uint8_t>(first + lane_id(), 0, true)[0];
}

} // namespace sparge::attention
