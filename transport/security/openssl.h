// Ownership of OpenSSL's objects, and of its errors.
#pragma once

#include <openssl/err.h>
#include <openssl/x509.h>

#include <memory>

#include "absl/cleanup/cleanup.h"

namespace paramd::transport {

template <auto kFree>
struct Freeing {
  void operator()(auto* object) const { kFree(object); }
};

template <typename T, auto kFree>
using Owned = std::unique_ptr<T, Freeing<kFree>>;
using Certificate = Owned<X509, X509_free>;
using PrivateKey = Owned<EVP_PKEY, EVP_PKEY_free>;

// Clears OpenSSL's error queue at the end of the scope. It belongs to the thread, and gRPC would
// take leftover errors for its own.
inline auto ClearErrorsLater() { return absl::MakeCleanup(ERR_clear_error); }

}  // namespace paramd::transport
