// Views of the caller's arrays, of any shape and strides, as byte sequences in row-major order.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "array/dtype.h"
#include "base/copy.h"
#include "base/portable.h"

namespace allrail {

constexpr size_t kMaxDims = 32;

struct Shape {
  std::span<const size_t> get_extents() const { return {extents.data(), ndim}; }
  size_t multiply_extents(size_t begin_dim, size_t end_dim) const {
    size_t result = 1;
    for (size_t dim = begin_dim; dim < end_dim; ++dim) result *= extents[dim];
    return result;
  }
  size_t get_element_count() const { return multiply_extents(0, ndim); }
  std::string to_string() const;

  size_t ndim = 0;
  std::array<size_t, kMaxDims> extents;  // Only `ndim` entries are set, as in `strides`.
};

// A cudaStream_t.
struct Stream {
  void* handle = nullptr;
};

struct Array : Shape {
  static Array make_flat(void* data, size_t element_count, const DType& dtype);

  size_t size_bytes() const { return get_element_count() * dtype.size; }
  // Sets row-major strides.
  void set_contiguous_strides();
  bool overlaps(const Array& other) const;
  // Whether any two elements overlap in memory.
  bool has_internal_overlap() const;

  std::byte* data = nullptr;
  DType dtype;
  std::optional<Stream> stream;             // The caller's current stream. Set only for GPU memory.
  std::array<ptrdiff_t, kMaxDims> strides;  // In bytes.
};

// An array's memory layout as contiguous runs and the strided dimensions outside them.
class StridedLayout {
 public:
  StridedLayout() : StridedLayout(size_t{0}) {}
  // A contiguous layout.
  ALLRAIL_PORTABLE explicit StridedLayout(size_t size_bytes)
      : size_bytes_(size_bytes), run_bytes_(size_bytes) {}
  // If `dim` is given, the layout covers only its first `extent` indices.
  explicit StridedLayout(const Array& array, size_t dim = kMaxDims, size_t extent = 0);

  constexpr bool is_contiguous() const { return ndim_ == 0; }
  constexpr size_t size_bytes() const { return size_bytes_; }
  constexpr size_t get_run_bytes() const { return run_bytes_; }
  // Any power of two that divides the result also divides the run length and every stride.
  constexpr size_t get_alignment_bits() const { return alignment_bits_; }
  // Converts a row-major `byte_index` to a memory offset from the array's first element.
  constexpr ptrdiff_t compute_offset(size_t byte_index) const {
    if (is_contiguous()) return static_cast<ptrdiff_t>(byte_index);
    auto memory_offset = static_cast<ptrdiff_t>(byte_index % run_bytes_);
    size_t run_index = byte_index / run_bytes_;
    for (size_t dim = 0; dim + 1 < ndim_; run_index /= dims_[dim++].extent)
      memory_offset += static_cast<ptrdiff_t>(run_index % dims_[dim].extent) * dims_[dim].stride;
    return memory_offset + static_cast<ptrdiff_t>(run_index) * dims_[ndim_ - 1].stride;
  }
  bool has_same_strides(const StridedLayout& other) const;
  void gather(const std::byte* base, size_t first_byte, std::span<std::byte> destination) const;
  void scatter(std::byte* base, size_t first_byte, std::span<const std::byte> source) const;

 private:
  struct Dim {
    size_t extent;
    ptrdiff_t stride;
    bool operator==(const Dim&) const = default;
  };

  template <class Copy>
  void for_each_run_batch(size_t first_byte, size_t size, Copy copy) const;

  size_t size_bytes_;
  size_t run_bytes_;
  size_t alignment_bits_ = 0;
  size_t ndim_ = 0;
  std::array<Dim, kMaxDims> dims_;  // Innermost first.
};

// A byte range of an array, in row-major order. The StridedLayout must outlive the slice.
class ArraySlice {
 public:
  constexpr ArraySlice(const StridedLayout& strided_layout, std::byte* base)
      : strided_layout_(&strided_layout), base_(base), size_(strided_layout.size_bytes()) {}

  constexpr size_t size() const { return size_; }
  // `offset` and `size` are clamped to this slice.
  constexpr ArraySlice slice(size_t offset, size_t size) const {
    ArraySlice result = *this;
    offset = std::min(offset, size_);
    result.offset_ += offset;
    result.size_ = std::min(size, size_ - offset);
    return result;
  }
  constexpr std::byte* get_address(size_t offset) const {
    return base_ + strided_layout_->compute_offset(offset_ + offset);
  }
  // The largest power of two, up to `max_alignment`, such that the slice consists of contiguous,
  // aligned units of that size.
  ALLRAIL_PORTABLE size_t get_alignment(size_t max_alignment) const {
    const size_t bits = reinterpret_cast<uintptr_t>(base_) | offset_ |
                        strided_layout_->get_alignment_bits() | max_alignment;
    return bits & (~bits + 1);
  }
  // Returns null if the array is not contiguous.
  constexpr std::byte* get_contiguous_data() const {
    return strided_layout_->is_contiguous() ? base_ + offset_ : nullptr;
  }
  bool is_same_as(const ArraySlice& other) const {
    if (get_contiguous_data() != nullptr)
      return get_contiguous_data() == other.get_contiguous_data();
    return base_ == other.base_ && offset_ == other.offset_ &&
           strided_layout_->has_same_strides(*other.strided_layout_);
  }

  void copy_to(std::byte* destination, CopyMode copy_mode = CopyMode::kPlain) const {
    if (size_ == 0) return;
    if (strided_layout_->is_contiguous()) {
      copy_bytes(destination, base_ + offset_, size_, copy_mode);
    } else {
      strided_layout_->gather(base_, offset_, {destination, size_});
    }
  }

  void copy_from(const std::byte* source, CopyMode copy_mode = CopyMode::kPlain) const {
    if (size_ == 0) return;
    if (strided_layout_->is_contiguous()) {
      copy_bytes(base_ + offset_, source, size_, copy_mode);
    } else {
      strided_layout_->scatter(base_, offset_, {source, size_});
    }
  }

 private:
  const StridedLayout* strided_layout_;
  std::byte* base_;
  size_t offset_ = 0;
  size_t size_;
};

// An array split into equal blocks along one dimension.
class ArrayBlocks {
 public:
  ArrayBlocks() : base_(nullptr) {}
  explicit ArrayBlocks(const Array& array) : strided_layout_(array), base_(array.data) {}
  ArrayBlocks(const Array& array, size_t dim, int block_count)
      : strided_layout_(array, dim, array.extents[dim] / static_cast<size_t>(block_count)),
        base_(array.data),
        stride_(strided_layout_.size_bytes() == 0
                    ? 0
                    : array.strides[dim] *
                          (static_cast<ptrdiff_t>(array.extents[dim]) / block_count)),
        block_count_(block_count) {}

  constexpr int get_block_count() const { return block_count_; }
  constexpr ArraySlice operator[](int index) const {
    return {strided_layout_, base_ + index * stride_};
  }

 private:
  StridedLayout strided_layout_;
  std::byte* base_;
  ptrdiff_t stride_ = 0;
  int block_count_ = 1;
};

// A row-major array with the shape and dtype of `original` that owns its storage. The creator
// copies the data into it.
struct PackedCopy : Array {
  PackedCopy(const Array& original, std::shared_ptr<void> memory)
      : Array(original), storage(std::move(memory)) {
    data = static_cast<std::byte*>(storage.get());
    set_contiguous_strides();
  }

  std::shared_ptr<void> storage;
};

}  // namespace allrail
