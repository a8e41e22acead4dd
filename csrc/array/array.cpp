#include "array/array.h"

#include <cstdlib>
#include <vector>

#include "base/error.h"

namespace allrail {
namespace {

// Returns the half-open address range that contains every element of `array`.
std::pair<const std::byte*, const std::byte*> get_address_range(const Array& array) {
  const std::byte* low = array.data;
  const std::byte* high = array.data + array.dtype.size;
  for (size_t dim = 0; dim < array.ndim; ++dim) {
    const ptrdiff_t last_offset =
        array.strides[dim] * static_cast<ptrdiff_t>(array.extents[dim] - 1);
    (last_offset < 0 ? low : high) += last_offset;
  }
  return {low, high};
}

// Exact for any strides. A dimension whose stride covers the span of all smaller-stride dimensions
// cannot cause an overlap, so only the elements of the other dimensions are enumerated.
bool has_overlapping_elements(const Array& array) {
  std::array<std::pair<size_t, size_t>, kMaxDims> dims;  // Stride and extent.
  size_t dim_count = 0;
  for (size_t dim = 0; dim < array.ndim; ++dim) {
    if (array.extents[dim] > 1)
      dims[dim_count++] = {static_cast<size_t>(std::abs(array.strides[dim])), array.extents[dim]};
  }
  std::ranges::sort(std::span(dims).first(dim_count));
  size_t span_bytes = array.dtype.size;
  size_t packed_size = array.dtype.size;
  size_t interleaved_count = 0;
  for (size_t index = 0; index < dim_count; ++index) {
    const auto [stride, extent] = dims[index];
    if (stride < span_bytes) interleaved_count = index + 1;
    span_bytes += stride * (extent - 1);
    packed_size *= extent;
    if (span_bytes < packed_size) return true;
  }
  if (interleaved_count == 0) return false;
  std::vector<size_t> offsets{0};
  for (const auto& [stride, extent] : std::span(dims).first(interleaved_count)) {
    const size_t inner_count = offsets.size();
    for (size_t index = inner_count; index < inner_count * extent; ++index)
      offsets.push_back(offsets[index - inner_count] + stride);
  }
  std::ranges::sort(offsets);
  return std::ranges::adjacent_find(offsets, [&](size_t first_byte, size_t second) {
           return second - first_byte < array.dtype.size;
         }) != offsets.end();
}

// Copies `run_count` runs of `run_bytes` each. A run of a strided array is usually one element, for
// which a memcpy call costs more than the copy, so common sizes are compile-time constants.
void copy_runs(std::byte* destination, ptrdiff_t destination_stride, const std::byte* source,
               ptrdiff_t source_stride, size_t run_bytes, size_t run_count) {
  const auto copy = [=](auto copy_size) {
#pragma GCC unroll 4
    for (ptrdiff_t i = 0; i < static_cast<ptrdiff_t>(run_count); ++i)
      std::memcpy(destination + i * destination_stride, source + i * source_stride, copy_size);
  };
  switch (run_bytes) {
    case 1: return copy(std::integral_constant<size_t, 1>());
    case 2: return copy(std::integral_constant<size_t, 2>());
    case 4: return copy(std::integral_constant<size_t, 4>());
    case 8: return copy(std::integral_constant<size_t, 8>());
    default: return copy(run_bytes);
  }
}

}  // namespace

std::string Shape::to_string() const {
  std::string text;
  for (const size_t extent : get_extents()) text += concat(text.empty() ? "" : ", ", extent);
  return concat("(", text, ndim == 1 ? ",)" : ")");
}

Array Array::make_flat(void* data, size_t element_count, const DType& dtype) {
  Array array;
  array.ndim = 1;
  array.extents[0] = element_count;
  array.data = static_cast<std::byte*>(data);
  array.dtype = dtype;
  array.set_contiguous_strides();
  return array;
}

void Array::set_contiguous_strides() {
  size_t stride = dtype.size;
  for (size_t dim = ndim; dim-- > 0;) {
    strides[dim] = static_cast<ptrdiff_t>(stride);
    stride *= extents[dim];
  }
}

bool Array::overlaps(const Array& other) const {
  if (size_bytes() == 0 || other.size_bytes() == 0) return false;
  const auto [low, high] = get_address_range(*this);
  const auto [other_low, other_high] = get_address_range(other);
  return std::less{}(low, other_high) && std::less{}(other_low, high);
}

bool Array::has_internal_overlap() const {
  // Fast path: each stride is at least the byte span of all later dimensions.
  size_t span_bytes = dtype.size;
  size_t dim = ndim;
  for (; dim > 0; --dim) {
    if (extents[dim - 1] == 0) return false;
    const auto stride = static_cast<size_t>(std::abs(strides[dim - 1]));
    if (extents[dim - 1] > 1 && stride < span_bytes) break;
    span_bytes += stride * (extents[dim - 1] - 1);
  }
  return dim != 0 && size_bytes() != 0 && has_overlapping_elements(*this);
}

StridedLayout::StridedLayout(const Array& array, size_t dim, size_t extent)
    : size_bytes_(array.dtype.size), run_bytes_(array.dtype.size) {
  for (size_t i = array.ndim; i-- > 0;) {
    const Dim current{i == dim ? extent : array.extents[i], array.strides[i]};
    size_bytes_ *= current.extent;
    if (current.extent == 1) continue;
    if (ndim_ == 0 && current.stride == static_cast<ptrdiff_t>(run_bytes_)) {
      run_bytes_ *= current.extent;
    } else if (ndim_ != 0 &&
               current.stride ==
                   dims_[ndim_ - 1].stride * static_cast<ptrdiff_t>(dims_[ndim_ - 1].extent)) {
      dims_[ndim_ - 1].extent *= current.extent;
    } else {
      dims_[ndim_++] = current;
      alignment_bits_ |= run_bytes_ | static_cast<size_t>(current.stride);
    }
  }
  if (size_bytes_ == 0) ndim_ = 0;
}

bool StridedLayout::has_same_strides(const StridedLayout& other) const {
  return run_bytes_ == other.run_bytes_ &&
         std::ranges::equal(std::span(dims_).first(ndim_),
                            std::span(other.dims_).first(other.ndim_));
}

// Calls copy(memory_offset, offset_in_range, run_bytes, run_count) for each batch of runs along the
// innermost dimension, and for the partial runs at both ends of the range.
template <class Copy>
void StridedLayout::for_each_run_batch(size_t first_byte, size_t size, Copy copy) const {
  for (size_t copied_bytes = 0; copied_bytes < size;) {
    const size_t offset_in_run = (first_byte + copied_bytes) % run_bytes_;
    const size_t run_index = (first_byte + copied_bytes) / run_bytes_;
    const size_t copy_size = std::min(run_bytes_ - offset_in_run, size - copied_bytes);
    const size_t run_count = copy_size < run_bytes_
                                 ? 1
                                 : std::min((size - copied_bytes) / run_bytes_,
                                            dims_[0].extent - run_index % dims_[0].extent);
    copy(compute_offset(first_byte + copied_bytes), copied_bytes, copy_size, run_count);
    copied_bytes += copy_size * run_count;
  }
}

void StridedLayout::gather(const std::byte* base, size_t first_byte,
                           std::span<std::byte> destination) const {
  for_each_run_batch(
      first_byte, destination.size(),
      [&](ptrdiff_t memory_offset, size_t copied_bytes, size_t size, size_t run_count) {
        copy_runs(destination.data() + copied_bytes, static_cast<ptrdiff_t>(size),
                  base + memory_offset, dims_[0].stride, size, run_count);
      });
}

void StridedLayout::scatter(std::byte* base, size_t first_byte,
                            std::span<const std::byte> source) const {
  for_each_run_batch(
      first_byte, source.size(),
      [&](ptrdiff_t memory_offset, size_t copied_bytes, size_t size, size_t run_count) {
        copy_runs(base + memory_offset, dims_[0].stride, source.data() + copied_bytes,
                  static_cast<ptrdiff_t>(size), size, run_count);
      });
}

}  // namespace allrail
