// The thin layer over one instruction set's vectors. Everything else in this folder is written once.
//
// All of it has internal linkage and uses no standard template, so no wide instruction can leak into
// code that other processors run. The build turns off contraction: a fused multiply-add happens only
// where fma() says so, and so alike in every tile shape.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(OUTLAST_VECTOR_512) || defined(OUTLAST_VECTOR_256)
#include <immintrin.h>
#elif defined(OUTLAST_NEON)
#include <arm_neon.h>
#endif

#include "../thread_pool.h"

#define OUTLAST_INLINED __attribute__((always_inline))
#define OUTLAST_INLINE inline OUTLAST_INLINED
#define OUTLAST_NOINLINE __attribute__((noinline))  // for a loop that needs every register
#define OUTLAST_UNROLL _Pragma("GCC unroll 16")

namespace outlast {
namespace {

#if defined(OUTLAST_VECTOR_512)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(OUTLAST_VECTOR_256)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(OUTLAST_NEON)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif
constexpr int kVectorBytes = 4 * kLanes, kCacheLine = 64;
constexpr float kInfinity = __builtin_inff();

template <class T, int Count>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * Count)));
};
using Floats = VectorOf<float, kLanes>::Type;
using Ints = VectorOf<int32_t, kLanes>::Type;
using Unsigneds = VectorOf<uint32_t, kLanes>::Type;
using Words = VectorOf<int16_t, 2 * kLanes>::Type;
using UnsignedWords = VectorOf<uint16_t, 2 * kLanes>::Type;
using Halves = VectorOf<int16_t, kLanes>::Type;  // the bits of float16
using Table = VectorOf<uint8_t, 16>::Type;

template <class T>
OUTLAST_INLINE T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
OUTLAST_INLINE T max(T a, T b) {
  return b > a ? b : a;
}

constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }
constexpr int round_up(int value, int multiple) { return ceil_div(value, multiple) * multiple; }

OUTLAST_INLINE Floats splat(float value) { return value - Floats{}; }
OUTLAST_INLINE Ints splat(int32_t value) { return value - Ints{}; }

template <class V = Floats>
OUTLAST_INLINE V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
OUTLAST_INLINE void store(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

// A row's tail takes the same arithmetic as its body. Lanes past `count` read as `fill`.
OUTLAST_INLINE Floats load_first(const float* from, int count, float fill = 0) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
  float lanes[kLanes];
  for (int lane = 0; lane < kLanes; lane++) lanes[lane] = lane < count ? from[lane] : fill;
  return load(lanes);
}

OUTLAST_INLINE void store_first(float* to, Floats value, int count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, value);
  float lanes[kLanes];
  store(lanes, value);
  for (int lane = 0; lane < count; lane++) to[lane] = lanes[lane];
}

OUTLAST_INLINE Ints lane_numbers() {
  constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(numbers);
}

// Prefetching never faults, so the address may be out of bounds.
OUTLAST_INLINE void prefetch(const void* base, size_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(base) + offset), 0, 3);
}

// For floats that are read in order and were written by another core. The processor's own prefetcher stops at each
// page.
OUTLAST_INLINE Floats load_streamed(const float* from, int count) {
  prefetch(from, 2048);
  return load_first(from, count);
}

// Prefetches into the L2 cache only.
OUTLAST_INLINE void prefetch_l2(const void* base, size_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(base) + offset), 0, 2);
}

// dot_words adds to each 32-bit lane the dot product of its two int16, and dot_bytes that of its four bytes. The bytes
// of `a` are offset by kByteOffset. All lanes of `b` are equal.
#if defined(OUTLAST_VECTOR_512) || defined(OUTLAST_VECTOR_256)
// These are assembly because GCC otherwise reorders the sums and spills them.
constexpr int kByteOffset = 128;

#if defined(OUTLAST_VNNI)
constexpr bool kHasByteDot = true;

// AVX-VNNI has the same instructions under another encoding.
#if !defined(__AVX512VNNI__)
#define OUTLAST_ENCODING "%{vex%} "
#else
#define OUTLAST_ENCODING ""
#endif

OUTLAST_INLINE void dot_words(Ints& sum, Ints a, Ints b) {
  __asm__(OUTLAST_ENCODING "vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}
OUTLAST_INLINE void dot_bytes(Ints& sum, Ints a, Ints b) {
  __asm__(OUTLAST_ENCODING "vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}
#else
// vpmaddubsw saturates, unless each pair of neighbours in `b` sums to at most 128.
constexpr bool kHasByteDot = false;

OUTLAST_INLINE void dot_bytes(Ints& sum, Ints a, Ints b) {
  static const Ints ones = 0x10001 - Ints{};  // read from memory, since a tile needs every register
  Ints products;
  __asm__("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
          : "+v"(sum), "=&v"(products)
          : "v"(a), "v"(b), "m"(ones));
}

OUTLAST_INLINE void dot_words(Ints& sum, Ints a, Ints b) {
  Ints products;
  __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
}

// Adds to each 16-bit word the products of its two bytes, wrapping. Those of `a` are under 64, so none saturates.
#define OUTLAST_NIBBLE_DOT
OUTLAST_INLINE void dot_nibbles(Ints& sums, Ints a, Ints b) {
  Ints products;
  __asm__("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(a), "v"(b));
}
#endif

#elif defined(OUTLAST_NEON)
constexpr bool kHasByteDot = true;
constexpr int kByteOffset = 0;

// NEON has no dot product of int16 pairs. The rows of a tile share the two instructions that split `a`.
OUTLAST_INLINE void dot_words(Ints& sum, Ints a, Ints b) {
  const int16x4_t pair = vget_low_s16(int16x8_t(b));
  sum = vmlal_lane_s16(vmlal_lane_s16(sum, vmovn_s32(a), pair, 0), vshrn_n_s32(a, 16), pair, 1);
}

OUTLAST_INLINE void dot_bytes(Ints& sum, Ints a, Ints b) { sum = vdotq_s32(sum, int8x16_t(a), int8x16_t(b)); }

#else
constexpr bool kHasByteDot = true;
constexpr int kByteOffset = 128;

template <int Bits>
OUTLAST_INLINE Ints signed_field(Ints lanes, int index) {
  return Ints(Unsigneds(lanes) << (32 - Bits * (index + 1))) >> (32 - Bits);
}

OUTLAST_INLINE void dot_words(Ints& sum, Ints a, Ints b) {
  for (int i = 0; i < 2; i++) sum += signed_field<16>(a, i) * signed_field<16>(b, i);
}

OUTLAST_INLINE void dot_bytes(Ints& sum, Ints a, Ints b) {
  for (int i = 0; i < 4; i++) sum += (a >> 8 * i & 0xFF) * signed_field<8>(b, i);
}
#endif

#if defined(OUTLAST_VECTOR_512) || defined(OUTLAST_VECTOR_256) || defined(OUTLAST_NEON)
constexpr bool kHasFma = true;
#else
constexpr bool kHasFma = false;
#endif

#if defined(OUTLAST_VECTOR_512)
OUTLAST_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
#elif defined(OUTLAST_VECTOR_256)
OUTLAST_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
#elif defined(OUTLAST_NEON)
OUTLAST_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
#else
OUTLAST_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
#endif

// Narrows each lane, which must fit a signed T. GCC's own conversion would narrow to bytes one lane at a time.
template <class T>
OUTLAST_INLINE auto narrowed(Ints value) {
  using Narrow = typename VectorOf<T, kLanes>::Type;
#if defined(OUTLAST_VECTOR_512)
  if constexpr (sizeof(T) == 1)
    return Narrow(_mm512_maskz_cvtepi32_epi8(0xFFFF, __m512i(value)));
  else
    return Narrow(_mm512_maskz_cvtepi32_epi16(0xFFFF, __m512i(value)));
#elif defined(OUTLAST_VECTOR_256)
  const __m128i words =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(value)), _mm256_extracti128_si256(__m256i(value), 1));
  if constexpr (sizeof(T) == 1)
    return Narrow(_mm_cvtsi128_si64(_mm_packs_epi16(words, words)));
  else
    return Narrow(words);
#else
  return __builtin_convertvector(__builtin_convertvector(value, VectorOf<int16_t, kLanes>::Type), Narrow);
#endif
}

// Replaces each byte, which is under 16, with that entry of the table.
OUTLAST_INLINE Ints look_up(Table table, Ints bytes) {
#if defined(OUTLAST_VECTOR_512)
  return Ints(_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xFFFF, __m128i(table)), __m512i(bytes)));
#elif defined(OUTLAST_VECTOR_256)
  return Ints(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(table)), __m256i(bytes)));
#elif defined(OUTLAST_NEON)
  return Ints(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(bytes)));
#else
  uint8_t each[kVectorBytes];
  store(each, bytes);
  for (uint8_t& byte : each) byte = table[byte];
  return load<Ints>(each);
#endif
}

// Loads one int8 or uint8 into each lane.
template <class Byte>
OUTLAST_INLINE Ints load_widened(const uint8_t* from) {
  [[maybe_unused]] constexpr bool kSigned = Byte(-1) < 0;
#if defined(OUTLAST_VECTOR_512)
  const __m128i bytes = load<__m128i>(from);
  return Ints(kSigned ? _mm512_maskz_cvtepi8_epi32(0xFFFF, bytes) : _mm512_maskz_cvtepu8_epi32(0xFFFF, bytes));
#elif defined(OUTLAST_VECTOR_256)
  const __m128i bytes = _mm_cvtsi64_si128(load<int64_t>(from));
  return Ints(kSigned ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#else
  return __builtin_convertvector(load<typename VectorOf<Byte, kLanes>::Type>(from), Ints);
#endif
}

// Loads two int16 or int8 into the words of each lane.
template <class Integer>
OUTLAST_INLINE Ints load_words(const void* from) {
  if constexpr (sizeof(Integer) == 2) return load<Ints>(from);
#if defined(OUTLAST_VECTOR_512)
  return Ints(_mm512_maskz_cvtepi8_epi16(~0u, load<__m256i>(from)));
#elif defined(OUTLAST_VECTOR_256)
  return Ints(_mm256_cvtepi8_epi16(load<__m128i>(from)));
#else
  return Ints(__builtin_convertvector(load<VectorOf<int8_t, 2 * kLanes>::Type>(from), Words));
#endif
}

OUTLAST_INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }

OUTLAST_INLINE Ints widen(Halves halves) {
#if defined(OUTLAST_VECTOR_512)
  return Ints(_mm512_maskz_cvtepi16_epi32(0xFFFF, __m256i(halves)));
#elif defined(OUTLAST_VECTOR_256)
  return Ints(_mm256_cvtepi16_epi32(__m128i(halves)));
#else
  return __builtin_convertvector(halves, Ints);
#endif
}

OUTLAST_INLINE Floats to_floats(Halves halves) {
#if defined(OUTLAST_VECTOR_512) || defined(OUTLAST_VECTOR_256)
  Floats floats;
  __asm__("vcvtph2ps %1, %0" : "=v"(floats) : "v"(halves));  // every processor with AVX2 has it
  return floats;
#elif defined(OUTLAST_NEON)
  return vcvt_f32_f16(float16x4_t(halves));
#else
  const Ints bits = widen(halves), size = bits & 0x7FFF;
  const Ints normal = (size << 13) + (size < 0x7C00 ? splat(112 << 23) : splat(224 << 23));
  return Floats(Unsigneds(size < 0x400 ? Ints(to_floats(size) * 0x1p-24f) : normal) | Unsigneds(bits) >> 15 << 31);
#endif
}

// The bits of a float16, from a float that was one. What is too large for one becomes NaN.
inline uint16_t exact_half(float value) {
  const uint32_t bits = load<uint32_t>(&value), size = bits & 0x7FFFFFFF;
  if (size >= (127 + 16) << 23) return 0x7E00;
  const uint32_t half =
      size < (127 - 14) << 23 ? uint32_t(__builtin_fabsf(value) * 0x1p24f) : (size >> 13) - (112 << 10);
  return uint16_t(half | bits >> 31 << 15);
}

// Adding 1.5 * 2^23 leaves the nearest integer in the low bits, for magnitudes under 2^22.
constexpr float kRounder = 0x1.8p23f;
OUTLAST_INLINE Ints round_to_ints(Floats value) {
#if defined(OUTLAST_VECTOR_512)
  return Ints(_mm512_maskz_cvtps_epi32(0xFFFF, value));
#elif defined(OUTLAST_VECTOR_256)
  return Ints(_mm256_cvtps_epi32(value));
#else
  return Ints(Unsigneds(value + kRounder) - Unsigneds(splat(kRounder)));
#endif
}

// Combines the lanes pairwise, in a fixed order.
template <class T, int Count = kLanes, class Combine>
OUTLAST_INLINE T fold(typename VectorOf<T, Count>::Type value, Combine combine) {
  if constexpr (Count == 2) {
    return combine(T(value[0]), T(value[1]));
  } else {
    typename VectorOf<T, Count / 2>::Type halves[2];
    std::memcpy(halves, &value, sizeof value);
    return fold<T, Count / 2>(combine(halves[0], halves[1]), combine);
  }
}

template <class V>
OUTLAST_INLINE auto sum_lanes(V value) {
  return fold<decltype(+value[0])>(value, [](auto a, auto b) { return a + b; });
}

template <class V>
OUTLAST_INLINE auto max_lanes(V value) {
  return fold<decltype(+value[0])>(value, [](auto a, auto b) { return max(a, b); });
}

// The largest magnitude is found among the bit patterns, so that NaN wins.
OUTLAST_INLINE Ints magnitude_bits(Floats values) { return Ints(values) & 0x7FFFFFFF; }
OUTLAST_INLINE float largest_magnitude(Ints bits) { return __builtin_bit_cast(float, max_lanes(bits)); }

// 2^x for x up to 0, within 4e-6. Exactly 1 at 0, and exactly 0 below kLeastExponent.
constexpr float kLeastExponent = -40;
OUTLAST_INLINE Floats exp2(Floats x) {
  const Floats shifted = x + (kRounder + 127), r = x - (shifted - (kRounder + 127));
  Floats series = splat(0.00958287326f);
  constexpr float terms[] = {0.0559064813f, 0.240240986f, 0.693124187f, 1.f};
  for (float term : terms) series = fma(series, r, splat(term));
  return x < kLeastExponent ? Floats{} : series * Floats(Unsigneds(shifted) << 23);
}

// Relative error under 3e-7. Exactly 0 below -60, which keeps slow subnormals out of later products.
OUTLAST_INLINE Floats exp(Floats x) {
  const Floats bounded = min(x, splat(88.f));
  const Floats shifted = fma(bounded, splat(1.44269504f), splat(kRounder)), power = shifted - kRounder;
  // ln 2 in two parts, of which the first multiplies exactly.
  const Floats r = fma(power, splat(2.12194440e-4f), fma(power, splat(-0.693359375f), bounded));
  Floats series = splat(1.f / 720);
  constexpr float terms[] = {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f};
  for (float term : terms) series = fma(series, r, splat(term));
  return x < -60.f ? Floats{} : series * Floats((Unsigneds(shifted) + 127) << 23);
}

// cap * tanh(x / cap)
OUTLAST_INLINE Floats soft_capped(Floats x, float cap) { return cap - 2 * cap / (1.f + exp(x * (2 / cap))); }

template <int Value>
struct Constant {
  static constexpr int value = Value;
};

// Calls `body` with `count`, which is in 1..Most, as a compile-time constant.
template <int Max, class Body>
OUTLAST_INLINE void with_constant(int count, Body body) {
  if constexpr (Max > 1)
    if (count < Max) return with_constant<Max - 1>(count, body);
  body(Constant<Max>{});
}

}  // namespace
}  // namespace outlast
