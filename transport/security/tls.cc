#include "transport/security/tls.h"

#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <memory>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/strip.h"
#include "core/file.h"
#include "core/limits.h"
#include "core/status.h"
#include "core/text.h"
#include "transport/security/openssl.h"

namespace paramd::transport {
namespace {

constexpr std::size_t kMaxFileBytes = 4 * kMiB;

Owned<BIO, BIO_free> Reader(const std::string& pem) {
  return Owned<BIO, BIO_free>(BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())));
}

// OpenSSL's default callback would ask for a password on the terminal.
int NoPassword(char* /*password*/, int /*size*/, int /*writing*/, void* /*data*/) { return -1; }

std::vector<Certificate> ParseCertificates(const std::string& pem) {
  const auto reader = Reader(pem);
  std::vector<Certificate> certificates;
  while (X509* next = PEM_read_bio_X509(reader.get(), nullptr, NoPassword, nullptr)) {
    certificates.emplace_back(next);
  }
  return certificates;
}

absl::StatusOr<std::vector<Certificate>> ReadCertificates(const std::filesystem::path& path,
                                                          std::string& pem) {
  ASSIGN_OR_RETURN(pem, ReadFile(path, kMaxFileBytes));
  std::vector<Certificate> certificates = ParseCertificates(pem);
  if (certificates.empty()) return InvalidArgument(Quoted(path), " holds no certificate in PEM");
  return certificates;
}

absl::Status CheckChain(const Tls& tls, int purpose) {
  const Owned<X509_STORE, X509_STORE_free> trusted(X509_STORE_new());
  for (const Certificate& authority : ParseCertificates(tls.ca)) {
    X509_STORE_add_cert(trusted.get(), authority.get());
  }
  const std::vector<Certificate> chain = ParseCertificates(tls.certificate);
  STACK_OF(X509)* const untrusted = sk_X509_new_null();
  const absl::Cleanup free_untrusted = [&] { sk_X509_free(untrusted); };
  for (const Certificate& certificate : chain) sk_X509_push(untrusted, certificate.get());

  const Owned<X509_STORE_CTX, X509_STORE_CTX_free> check(X509_STORE_CTX_new());
  X509_STORE_CTX_init(check.get(), trusted.get(), chain.at(0).get(), untrusted);
  X509_STORE_CTX_set_purpose(check.get(), purpose);
  // Debian's OpenSSL would not use weaker keys, such as RSA of 1,024 bits.
  X509_VERIFY_PARAM_set_auth_level(X509_STORE_CTX_get0_param(check.get()), 2);
  if (X509_verify_cert(check.get()) == 1) return absl::OkStatus();
  return InvalidArgument(X509_verify_cert_error_string(X509_STORE_CTX_get_error(check.get())));
}

}  // namespace

absl::StatusOr<Tls> ReadTls(const TlsFiles& files) {
  const auto clear_errors = ClearErrorsLater();
  Tls tls;
  RETURN_IF_ERROR(ReadCertificates(files.ca, tls.ca).status());
  if (files.certificate.empty()) return tls;
  ASSIGN_OR_RETURN(const auto chain, ReadCertificates(files.certificate, tls.certificate));
  ASSIGN_OR_RETURN(tls.key, ReadFile(files.key, kMaxFileBytes));
  const PrivateKey key(
      PEM_read_bio_PrivateKey(Reader(tls.key).get(), nullptr, NoPassword, nullptr));
  if (!key) return InvalidArgument(Quoted(files.key), " holds no unencrypted private key in PEM");
  if (X509_check_private_key(chain.front().get(), key.get()) != 1) {
    return InvalidArgument(Quoted(files.key), " is not the key of ", Quoted(files.certificate));
  }
  std::tm expiry = {};
  ASN1_TIME_to_tm(X509_get0_notAfter(chain.front().get()), &expiry);
  tls.expiry = timegm(&expiry);
  return tls;
}

absl::Status CheckValidForServer(const Tls& tls, const std::string& host) {
  const auto clear_errors = ClearErrorsLater();
  RETURN_IF_ERROR(CheckChain(tls, X509_PURPOSE_SSL_SERVER));
  const Certificate certificate = std::move(ParseCertificates(tls.certificate).at(0));
  // As in gRPC, the common name counts only where there is no alternative name of any kind.
  const bool has_names = X509_get_ext_by_NID(certificate.get(), NID_subject_alt_name, -1) >= 0;
  const unsigned flags =
      X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS | (has_names ? X509_CHECK_FLAG_NEVER_CHECK_SUBJECT : 0);
  const absl::string_view relative = absl::StripSuffix(host, ".");
  if (X509_check_ip_asc(certificate.get(), host.c_str(), 0) == 1 ||
      X509_check_host(certificate.get(), relative.data(), relative.size(), flags, nullptr) == 1) {
    return absl::OkStatus();
  }
  return InvalidArgument("it does not name ", Quoted(host), ", where this shard is reached");
}

absl::Status CheckValidForClient(const Tls& tls) {
  const auto clear_errors = ClearErrorsLater();
  return CheckChain(tls, X509_PURPOSE_SSL_CLIENT);
}

}  // namespace paramd::transport
