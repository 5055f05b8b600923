// Tokens in LDS on gfx950, in the form that its loads to LDS leave. Nothing is transposed on the
// way in: one image gives fragments whose rows are tokens, and fragments whose rows are channels.
#pragma once

#include "pipelines/lds_stage.hpp"

namespace sparge::attention {

// A chunk is what one load of a wave writes: 128 bytes of each of 8 tokens, as two columns of 64.
// The padding after it puts the 16 lanes that LDS serves together on different banks. Only the
// transposing reads of 16 x 16 MFMAs conflict, two ways.
template <class Shape, int Tokens>
struct RowImage {
    static constexpr int kChunkTokens = 8, kChunkWidth = 128, kColumnWidth = 64, kPiece = 16;
    static constexpr int kChunkBytes = kChunkTokens * kChunkWidth;

    // For tokens of so many bytes, a multiple of the chunks' width.
    static constexpr int bytes(uint32_t width) { return offset(0, width); }

    static constexpr int offset(uint32_t token, uint32_t byte) {
        const uint32_t chunk = (byte / kChunkWidth * Tokens + token) / kChunkTokens;
        const uint32_t column = byte % kChunkWidth / kColumnWidth;
        return chunk * kChunkBytes + chunk / Shape::kRows * Shape::kRows * kPiece +
               (column * kChunkTokens + token % kChunkTokens) * kColumnWidth + byte % kColumnWidth;
    }

    // Which piece of a chunk a lane loads.
    static constexpr uint32_t token_of(uint32_t lane) {
        return lane * kPiece / kColumnWidth % kChunkTokens;
    }
    static constexpr uint32_t byte_of(uint32_t lane) {
        return lane * kPiece / (kChunkTokens * kColumnWidth) * kColumnWidth +
               lane * kPiece % kColumnWidth;
    }

    // A lane's part of the addresses of the two reads below. A caller may add a slot's to it.
    template <class T>
    static CK_TILE_DEVICE int lane_offset(uint32_t thread = threadIdx.x) {
        return offset(Shape::column_in_row(Shape::row(0, thread)),
                      Shape::first_column(thread) * sizeof(T));
    }
    static CK_TILE_DEVICE int transposed_lane_offset(uint32_t thread = threadIdx.x) {
        const uint32_t first_row = Shape::row(0, thread) / 16 * 16 + thread % 4 * 4;
        return offset(Shape::first_column(thread) + thread % 16 / 4,
                      2 * Shape::column_in_row(first_row));
    }

    // A fragment of the panel that starts at that token and channel, with a row for each token.
    template <class T>
    static CK_TILE_DEVICE Words<4> read(LdsByte* image, int token, int channel, int fragment,
                                        int own = lane_offset<T>()) {
        const int byte = channel * sizeof(T);
        return lds_words<4>(image + own +
                            (Shape::kRows == 1 ? offset(token, byte + fragment * kPiece)
                                               : offset(token + second_rows(fragment), byte)));
    }

    // The same with a row for each channel, of 16 bits. Every lane must be active.
    static CK_TILE_DEVICE Words<4> read_transposed(LdsByte* image, int token, int channel,
                                                   int fragment,
                                                   int own = transposed_lane_offset()) {
        const auto four_tokens = [&](int first) {
            return read_four_rows(image + own +
                                  (Shape::kRows == 1
                                       ? offset(first + 8 * fragment, 2 * channel)
                                       : offset(first, 2 * (channel + second_rows(fragment)))));
        };
        return join(four_tokens(token), four_tokens(token + 4));
    }

private:
    static constexpr int second_rows(int fragment) {
        return Shape::column_in_row(fragment * Shape::kSize);
    }

    static CK_TILE_DEVICE Words<2> read_four_rows(LdsByte* address) {
        using Four = __attribute__((address_space(3))) ck::ext_vector_t<int16_t, 4>;
        return ck::bit_cast<Words<2>>(__builtin_amdgcn_ds_read_tr16_b64_v4i16((Four*)address));
    }
};

} // namespace sparge::attention
