#include "tests/cc/fuzz/mutator.h"

#include <array>
#include <limits>
#include <optional>
#include <random>
#include <vector>

#include "core/limits.h"
#include "core/text.h"
#include "tests/cc/fuzz/fuzzer.h"

namespace paramd::fuzz {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::Reflection;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr std::array kReals = {0.0,       -1.0,       0.5,
                               1.0,       1e-320,     1e300,
                               kInfinity, -kInfinity, std::numeric_limits<double>::quiet_NaN()};
constexpr std::array kNames = {"",    ".", "..", "../..",  "../../../up", "a/b",    "/",
                               "%2E", "A", "\n", ".tmp-a", "HEAD",        "auto-0", "\u009b"};

// Appends `message` and every message inside it to `all`.
void Collect(Message& message, std::vector<Message*>& all) {
  all.push_back(&message);
  const Reflection& reflection = *message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    if (field->message_type() == nullptr) continue;
    if (!field->is_repeated()) {
      Collect(*reflection.MutableMessage(&message, field), all);
      continue;
    }
    for (int i = 0; i < reflection.FieldSize(message, field); ++i) {
      Collect(*reflection.MutableRepeatedMessage(&message, field, i), all);
    }
  }
}

class Mutator {
 public:
  explicit Mutator(std::uint32_t seed) : random_(seed) {}

  void MutateWithin(Message& root) {
    std::vector<Message*> all;
    Collect(root, all);
    // The root is mutated more often than other messages, since it holds a script's order.
    MutateFieldOf(OneIn(4) ? root : *Pick(all));
  }

 private:
  int Below(int limit) { return static_cast<int>(random_() % limit); }
  bool OneIn(int count) { return Below(count) == 0; }

  template <typename Choices>
  Choices::value_type Pick(const Choices& choices) {
    return choices[random_() % choices.size()];
  }

  void MutateFieldOf(Message& message) {
    const int fields = message.GetDescriptor()->field_count();
    if (fields == 0) return;
    const FieldDescriptor* field = message.GetDescriptor()->field(Below(fields));
    if (field->is_repeated()) return MutateList(message, field);
    if (OneIn(8)) return message.GetReflection()->ClearField(&message, field);
    MutateValue(message, field, std::nullopt);
  }

  void MutateList(Message& message, const FieldDescriptor* field) {
    const Reflection& reflection = *message.GetReflection();
    const int size = reflection.FieldSize(message, field);
    if (size == 0 || OneIn(2)) {
      MutateValue(message, field, size);
      for (int i = size, place = Below(size + 1); i > place; --i) {
        reflection.SwapElements(&message, field, i, i - 1);
      }
    } else if (OneIn(3)) {
      for (int i = Below(size); i + 1 < size; ++i) {
        reflection.SwapElements(&message, field, i, i + 1);
      }
      reflection.RemoveLast(&message, field);
    } else if (OneIn(2)) {
      const int first = Below(size);
      reflection.SwapElements(&message, field, first, Below(size));
    } else {
      MutateValue(message, field, Below(size));
    }
  }

  // `index` is that of a list's element, or the list's size to append one.
  void MutateValue(Message& message, const FieldDescriptor* field, std::optional<int> index) {
    const Reflection& reflection = *message.GetReflection();
    const bool appends = index && *index == reflection.FieldSize(message, field);
// Reflection has five methods for each type, which differ only in their names.
#define VARY(Type, vary)                                                                      \
  if (!index) {                                                                               \
    reflection.Set##Type(&message, field, vary(reflection.Get##Type(message, field)));        \
  } else if (appends) {                                                                       \
    reflection.Add##Type(&message, field, vary({}));                                          \
  } else {                                                                                    \
    reflection.SetRepeated##Type(&message, field, *index,                                     \
                                 vary(reflection.GetRepeated##Type(message, field, *index))); \
  }                                                                                           \
  return
    switch (field->cpp_type()) {
      case FieldDescriptor::CPPTYPE_INT32:
        VARY(Int32, Integer<std::int32_t>);
      case FieldDescriptor::CPPTYPE_INT64:
        VARY(Int64, Integer<std::int64_t>);
      case FieldDescriptor::CPPTYPE_UINT32:
        VARY(UInt32, Integer<std::uint32_t>);
      case FieldDescriptor::CPPTYPE_UINT64:
        VARY(UInt64, Integer<std::uint64_t>);
      case FieldDescriptor::CPPTYPE_ENUM:
        VARY(EnumValue, Integer<int>);
      case FieldDescriptor::CPPTYPE_BOOL:
        VARY(Bool, Flag);
      case FieldDescriptor::CPPTYPE_DOUBLE:
        VARY(Double, Real);
      case FieldDescriptor::CPPTYPE_FLOAT:
        VARY(Float, Real);
      case FieldDescriptor::CPPTYPE_STRING:
        if (field->type() == FieldDescriptor::TYPE_BYTES) {
          VARY(String, MutateBytes);
        }
        VARY(String, Text);
      default:
        break;
    }
#undef VARY
    if (!index) return MutateFieldOf(*reflection.MutableMessage(&message, field));
    if (!appends) return MutateFieldOf(*reflection.MutableRepeatedMessage(&message, field, *index));
    Message& added = *reflection.AddMessage(&message, field);
    if (*index == 0 || OneIn(2)) return MutateFieldOf(added);
    added.CopyFrom(reflection.GetRepeatedMessage(message, field, Below(*index)));
  }

  // Returns a value that is small, near the old one, or near a power of two, as all limits are.
  template <typename T>
  T Integer(T old) {
    if (OneIn(3)) return static_cast<T>(Below(12));
    const int bits = 8 * sizeof(T);
    const int power = OneIn(4) ? bits : Below(bits);
    const std::uint64_t edge = power == bits ? 0 : std::uint64_t{1} << power;
    const std::uint64_t near = OneIn(2) ? static_cast<std::uint64_t>(old) : edge;
    return static_cast<T>(near + Below(3) - 1);
  }

  static bool Flag(bool old) { return !old; }
  double Real(double /*old*/) { return Pick(kReals); }

  // Protobuf refuses a string that is not UTF-8 before any handler sees it.
  std::string Text(const std::string& old) {
    if (OneIn(3)) return Pick(kNames);
    if (OneIn(8)) return std::string(kMaxNameBytes + Below(2), '/');
    const std::string text = MutateBytes(old);
    return IsUtf8(text) ? text : old + "é";
  }

  std::mt19937 random_;
};

}  // namespace

void MutateField(Message& message, std::uint32_t seed) { Mutator(seed).MutateWithin(message); }

}  // namespace paramd::fuzz
