#include "kernels/reference/training.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

#include "kernels/reference/floats.h"
#include "kernels/row_math.h"

namespace paramd::kernels::reference {
namespace {

double Get(Input array, std::size_t row, std::size_t column) {
  return Load(array.data, array.type, row * array.stride + column);
}

void Put(double value, Output array, std::size_t row, std::size_t column) {
  if (array.data == nullptr) return;
  Store(static_cast<float>(value), array.data, array.type, row * array.stride + column);
}

double Rounded(double value, FloatType type) {
  std::uint32_t element = 0;
  Store(static_cast<float>(value), &element, type, 0);
  return Load(&element, type, 0);
}

template <typename Term>
double Sum(std::size_t count, const Term& term) {
  double sum = 0;
  for (std::size_t i = 0; i < count; ++i) sum += term(i);
  return sum;
}

double Gain(const Norm& norm, std::size_t column) {
  if (norm.weight.data == nullptr) return 1;
  return Get(norm.weight, 0, column) + (norm.form == Norm::Form::kGemma ? 1 : 0);
}

struct ValueAndSlope {
  double value;
  double slope;
};

ValueAndSlope Activate(Glu::Activation activation, double a) {
  if (activation == Glu::Activation::kSilu) {
    const double sigmoid = 1 / (1 + std::exp(-a));
    return {a * sigmoid, sigmoid + a * sigmoid * (1 - sigmoid)};
  }
  const double scale = std::sqrt(2 / std::numbers::pi);
  const double t = std::tanh(scale * (a + 0.044715 * a * a * a));
  return {a * (1 + t) / 2, (1 + t) / 2 + a * (1 - t * t) * scale * (1 + 3 * 0.044715 * a * a) / 2};
}

void RotateHead(const Rope& rope, Input cos, Input sin, Input from, Output to) {
  const std::size_t half = rope.rotated_width / 2;
  for (std::size_t i = 0; i < rope.width; ++i) {
    double value = Get(from, 0, i);
    if (i < rope.rotated_width) {
      const std::size_t partner = i < half ? i + half : i - half;
      const double sign = i < half ? -1 : 1;
      const double factor = rope.backward ? -sign * Get(sin, 0, partner) : sign * Get(sin, 0, i);
      value = value * Get(cos, 0, i) + Get(from, 0, partner) * factor;
    }
    Put(value, to, 0, i);
  }
}

// One row of a cross-entropy, whose label is a class.
struct Softmax {
  Softmax(const CrossEntropy& loss, std::size_t row) : loss(loss), label(loss.labels[row]) {
    for (std::size_t c = 0; c < loss.classes; ++c) {
      const double logit = Get(loss.logits, row, c);
      z.push_back(loss.softcap == 0 ? logit : loss.softcap * std::tanh(logit / loss.softcap));
    }
    const double max = *std::ranges::max_element(z);
    log_sum_exp =
        max + std::log(Sum(z.size(), [&](std::size_t c) { return std::exp(z[c] - max); }));
  }

  double Weight(std::size_t c) const {
    return loss.class_weights == nullptr ? 1 : loss.class_weights[c];
  }

  // The smoothed and weighted distribution that the label stands for.
  double Target(std::size_t c) const {
    const double smoothing = loss.label_smoothing;
    return Weight(c) * (smoothing / z.size() + (c == label ? 1 - smoothing : 0));
  }

  const CrossEntropy& loss;
  std::size_t label;
  std::vector<double> z;
  double log_sum_exp = 0;
};

bool IsClass(const CrossEntropy& loss, std::size_t row) {
  const std::int64_t label = loss.labels[row];
  return label != loss.ignore_index && label >= 0 && static_cast<std::size_t>(label) < loss.classes;
}

float IgnoredOrInvalid(const CrossEntropy& loss, std::size_t row) {
  return loss.labels[row] == loss.ignore_index ? 0 : NAN;
}

}  // namespace

void Run(const NormForward& pass) {
  const Norm& norm = pass.norm;
  for (std::size_t row = 0; row < norm.rows; ++row) {
    const auto x = [&](std::size_t i) { return Get(norm.x, row, i); };
    const double mean = norm.form == Norm::Form::kLayer ? Sum(norm.width, x) / norm.width : 0;
    const double squares = Sum(norm.width, [&](std::size_t i) { return std::pow(x(i) - mean, 2); });
    const double scale = 1 / std::sqrt(squares / norm.width + pass.eps);
    pass.statistics[row * kStatisticsPerRow] = static_cast<float>(mean);
    pass.statistics[row * kStatisticsPerRow + 1] = static_cast<float>(scale);
    for (std::size_t i = 0; i < norm.width; ++i) {
      double normal = (x(i) - mean) * scale;
      if (norm.form == Norm::Form::kLlama) normal = Rounded(normal, norm.x.type);
      const double bias = pass.bias.data == nullptr ? 0 : Get(pass.bias, 0, i);
      Put(normal * Gain(norm, i) + bias, pass.y, row, i);
    }
  }
}

void Run(const NormBackward& pass) {
  const Norm& norm = pass.norm;
  std::vector<double> dweight(norm.width);
  std::vector<double> dbias(norm.width);
  for (std::size_t row = 0; row < norm.rows; ++row) {
    const double mean = pass.statistics[row * kStatisticsPerRow];
    const double scale = pass.statistics[row * kStatisticsPerRow + 1];
    const auto normal = [&](std::size_t i) { return (Get(norm.x, row, i) - mean) * scale; };
    const auto dnormal = [&](std::size_t i) { return Get(pass.dy, row, i) * Gain(norm, i); };
    const double shift = norm.form == Norm::Form::kLayer ? Sum(norm.width, dnormal) : 0;
    const double along = Sum(norm.width, [&](std::size_t i) { return dnormal(i) * normal(i); });
    for (std::size_t i = 0; i < norm.width; ++i) {
      Put(scale * (dnormal(i) - (shift + normal(i) * along) / norm.width), pass.dx, row, i);
      dweight[i] += Get(pass.dy, row, i) * normal(i);
      dbias[i] += Get(pass.dy, row, i);
    }
  }
  for (std::size_t i = 0; i < norm.width; ++i) {
    Put(dweight[i], pass.dweight, 0, i);
    Put(dbias[i], pass.dbias, 0, i);
  }
}

void Run(const GluForward& pass) {
  const Glu& glu = pass.glu;
  for (std::size_t row = 0; row < glu.rows; ++row) {
    for (std::size_t i = 0; i < glu.width; ++i) {
      const double activated = Activate(glu.activation, Get(glu.gate, row, i)).value;
      Put(Rounded(activated, glu.gate.type) * Get(glu.up, row, i), pass.y, row, i);
    }
  }
}

void Run(const GluBackward& pass) {
  const Glu& glu = pass.glu;
  for (std::size_t row = 0; row < glu.rows; ++row) {
    for (std::size_t i = 0; i < glu.width; ++i) {
      const auto [activated, slope] = Activate(glu.activation, Get(glu.gate, row, i));
      const double dy = Get(pass.dy, row, i);
      Put(dy * Get(glu.up, row, i) * slope, pass.dgate, row, i);
      Put(dy * activated, pass.dup, row, i);
    }
  }
}

void Run(const Rope& pass) {
  for (const Rope::Operand& operand : {pass.q, pass.k}) {
    for (std::size_t batch = 0; batch < pass.batch; ++batch) {
      for (std::size_t head = 0; head < operand.heads; ++head) {
        for (std::size_t token = 0; token < pass.tokens; ++token) {
          RotateHead(pass, HeadsOf(pass.cos, batch, token), HeadsOf(pass.sin, batch, token),
                     HeadsOf(operand.from, batch, token, head),
                     HeadsOf(operand.to, batch, token, head));
        }
      }
    }
  }
}

void Run(const CrossEntropyForward& pass) {
  const CrossEntropy& loss = pass.loss;
  for (std::size_t row = 0; row < loss.rows; ++row) {
    std::int64_t prediction = -1;
    pass.losses[row] = IgnoredOrInvalid(loss, row);
    if (IsClass(loss, row)) {
      const Softmax softmax(loss, row);
      double value = Sum(loss.classes, [&](std::size_t c) {
        const bool counts = c == softmax.label || loss.label_smoothing != 0;
        return counts ? softmax.Target(c) * (softmax.log_sum_exp - softmax.z[c]) : 0;
      });
      value += loss.z_loss * softmax.Weight(softmax.label) * std::pow(softmax.log_sum_exp, 2);
      pass.losses[row] = static_cast<float>(value);
      prediction = std::ranges::max_element(softmax.z) - softmax.z.begin();
    }
    if (pass.predictions != nullptr) pass.predictions[row] = prediction;
  }
}

void Run(const CrossEntropyBackward& pass) {
  const CrossEntropy& loss = pass.loss;
  for (std::size_t row = 0; row < loss.rows; ++row) {
    if (!IsClass(loss, row)) {
      for (std::size_t c = 0; c < loss.classes; ++c) {
        Put(IgnoredOrInvalid(loss, row), pass.dlogits, row, c);
      }
      continue;
    }
    const Softmax softmax(loss, row);
    const double dlog_sum_exp =
        Sum(loss.classes, [&](std::size_t c) { return softmax.Target(c); }) +
        2 * loss.z_loss * softmax.Weight(softmax.label) * softmax.log_sum_exp;
    for (std::size_t c = 0; c < loss.classes; ++c) {
      const double z = softmax.z[c];
      const double dz = dlog_sum_exp * std::exp(z - softmax.log_sum_exp) - softmax.Target(c);
      const double cap_slope = loss.softcap == 0 ? 1 : 1 - std::pow(z / loss.softcap, 2);
      Put(pass.dlosses[row * pass.dlosses_stride] * dz * cap_slope, pass.dlogits, row, c);
    }
  }
}

}  // namespace paramd::kernels::reference
