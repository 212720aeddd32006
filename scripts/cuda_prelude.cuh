// NumPy's arrays and Python's tuples and operators, for the translated functions.
// The tests define CHECK_INDEX, and run this file on the host with every index checked.
#ifndef CHECK_INDEX
#define CHECK_INDEX(index, size)
#endif
#define SCALAR __device__ __forceinline__

using int8 = signed char;
using uint8 = unsigned char;
using uint16 = unsigned short;
using int32 = int;
using uint32 = unsigned int;
using int64 = long long;
using uint64 = unsigned long long;
using float32 = float;
using float64 = double;

template <class T> SCALAR T lesser(T a, T b) { return b < a ? b : a; }
template <class T> SCALAR T greater(T a, T b) { return b > a ? b : a; }

SCALAR int64 floor_divide(int64 a, int64 b) { return a / b - (a % b != 0 && (a ^ b) < 0); }
SCALAR int64 modulo(int64 a, int64 b) { return a - floor_divide(a, b) * b; }

// C-contiguous.
template <class T, int Axes> struct Array {
  T* data;
  int64 shape[Axes];

  SCALAR int64 row_size() const {
    int64 size = 1;
    for (int axis = 1; axis < Axes; ++axis) size *= shape[axis];
    return size;
  }

  SCALAR decltype(auto) operator[](int64 index) const {
    CHECK_INDEX(index, shape[0]);
    if constexpr (Axes == 1) {
      return data[index];
    } else {
      Array<T, Axes - 1> row{data + index * row_size(), {}};
      for (int axis = 1; axis < Axes; ++axis) row.shape[axis - 1] = shape[axis];
      return row;
    }
  }

  SCALAR Array slice(int64 start, int64 stop) const {
    CHECK_INDEX(stop, shape[0] + 1);
    CHECK_INDEX(start, stop + 1);
    Array part = *this;
    part.data += start * row_size();
    part.shape[0] = stop - start;
    return part;
  }

  SCALAR void fill(T value) const {
    for (int64 index = 0; index < shape[0] * row_size(); ++index) data[index] = value;
  }
};

template <class... Items> struct Tuple {};
template <class First, class... Others> struct Tuple<First, Others...> {
  First first;
  Tuple<Others...> others;
};

SCALAR Tuple<> tuple_of() { return {}; }
template <class First, class... Others>
SCALAR Tuple<First, Others...> tuple_of(First first, Others... others) {
  return {first, tuple_of(others...)};
}

template <int Index, class... Items> SCALAR auto item(const Tuple<Items...>& tuple) {
  if constexpr (Index == 0) {
    return tuple.first;
  } else {
    return item<Index - 1>(tuple.others);
  }
}

// A launch's arguments. An array is its address and then its shape.
struct Words {
  int64 at[WORDS];

  template <class T, int Axes> SCALAR Array<T, Axes> array(int word) const {
    Array<T, Axes> array{reinterpret_cast<T*>(at[word]), {}};
    for (int axis = 0; axis < Axes; ++axis) array.shape[axis] = at[word + 1 + axis];
    return array;
  }
};
