#include "transport/security/issue.h"

#include <arpa/inet.h>
#include <openssl/pem.h>
#include <openssl/rand.h>
#include <openssl/x509v3.h>

#include <algorithm>
#include <array>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "core/file.h"
#include "core/status.h"
#include "core/text.h"
#include "transport/grpc/channel.h"
#include "transport/security/openssl.h"
#include "transport/security/tls.h"
#include "transport/security/tokens.h"

namespace paramd::transport {
namespace {

constexpr int kValidDays = 3650;
constexpr std::size_t kTokenBytes = 32;

using Extensions = std::map<int, std::string>;  // Maps OpenSSL's NIDs to values in its syntax.

struct Identity {
  PrivateKey key;
  Certificate certificate;
};

absl::Status OpenSslError() {
  const char* const reason = ERR_reason_error_string(ERR_get_error());
  return absl::InternalError(absl::StrCat("OpenSSL failed: ", reason ? reason : "no reason given"));
}

absl::StatusOr<std::string> AlternativeName(const std::string& host) {
  in6_addr unused{};
  for (const int family : {AF_INET, AF_INET6}) {
    if (inet_pton(family, host.c_str(), &unused) == 1) return "IP:" + host;
  }
  const auto fits = [](char c) {
    return absl::ascii_isalnum(c) || c == '.' || c == '-' || c == '_';
  };
  if (host.empty() || !std::ranges::all_of(host, fits)) {
    return InvalidArgument(Quoted(host), " is neither a host's name nor an IP address");
  }
  return "DNS:" + (host.ends_with('.') ? host.substr(0, host.size() - 1) : host);
}

// Without an `issuer`, the certificate is signed with its own key.
absl::StatusOr<Identity> NewIdentity(const std::string& name, const Extensions& extensions,
                                     const Identity* issuer) {
  Identity made{PrivateKey(EVP_EC_gen("P-256")), Certificate(X509_new())};
  if (!made.key || !made.certificate) return OpenSslError();
  const Identity& signer = issuer != nullptr ? *issuer : made;
  X509* const certificate = made.certificate.get();
  // The certificate is valid from yesterday, for machines whose clocks lag.
  const bool filled =
      X509_set_version(certificate, X509_VERSION_3) &&
      ASN1_INTEGER_set(X509_get_serialNumber(certificate), issuer != nullptr ? 2 : 1) &&
      X509_time_adj_ex(X509_getm_notBefore(certificate), -1, 0, nullptr) &&
      X509_time_adj_ex(X509_getm_notAfter(certificate), kValidDays, 0, nullptr) &&
      X509_NAME_add_entry_by_txt(X509_get_subject_name(certificate), "CN", MBSTRING_ASC,
                                 reinterpret_cast<const unsigned char*>(name.c_str()), -1, -1, 0) &&
      X509_set_issuer_name(certificate, X509_get_subject_name(signer.certificate.get())) &&
      X509_set_pubkey(certificate, made.key.get());
  if (!filled) return OpenSslError();
  X509V3_CTX context{};
  X509V3_set_ctx(&context, signer.certificate.get(), certificate, nullptr, nullptr, 0);
  for (const auto& [number, value] : extensions) {
    const Owned<X509_EXTENSION, X509_EXTENSION_free> extension(
        X509V3_EXT_conf_nid(nullptr, &context, number, value.c_str()));
    if (!extension || !X509_add_ext(certificate, extension.get(), -1)) return OpenSslError();
  }
  if (X509_sign(certificate, signer.key.get(), EVP_sha256()) == 0) return OpenSslError();
  return made;
}

// Returns the text that `write` puts into the BIO that it is given.
absl::StatusOr<std::string> Written(const auto& write) {
  const Owned<BIO, BIO_free> memory(BIO_new(BIO_s_mem()));
  if (!memory || write(memory.get()) != 1) return OpenSslError();
  char* start = nullptr;
  const auto size = static_cast<std::size_t>(BIO_get_mem_data(memory.get(), &start));
  return std::string(start, size);
}

// The content of each file, by name.
absl::StatusOr<std::map<std::string, std::string>> NewFiles(const std::vector<std::string>& hosts) {
  const auto clear_errors = ClearErrorsLater();
  std::vector<std::string> names;
  for (const std::string& host : hosts) {
    ASSIGN_OR_RETURN(names.emplace_back(), AlternativeName(host));
  }
  const Extensions signing = {{NID_basic_constraints, "critical,CA:TRUE,pathlen:0"},
                              {NID_key_usage, "critical,keyCertSign"},
                              {NID_subject_key_identifier, "hash"}};
  const Extensions serving = {{NID_subject_alt_name, absl::StrJoin(names, ",")},
                              {NID_key_usage, "critical,digitalSignature"},
                              {NID_ext_key_usage, "serverAuth,clientAuth"},
                              {NID_authority_key_identifier, "keyid"}};
  ASSIGN_OR_RETURN(const Identity authority,
                   NewIdentity("paramd authority " + RandomHex(), signing, nullptr));
  ASSIGN_OR_RETURN(const Identity holder, NewIdentity("paramd cluster", serving, &authority));

  const auto pem_of = [](const Identity& identity) {
    return Written([&](BIO* out) { return PEM_write_bio_X509(out, identity.certificate.get()); });
  };
  const auto write_key = [&](BIO* out) {
    return PEM_write_bio_PrivateKey(out, holder.key.get(), nullptr, nullptr, 0, nullptr, nullptr);
  };
  std::map<std::string, std::string> files;
  ASSIGN_OR_RETURN(files["ca.crt"], pem_of(authority));
  ASSIGN_OR_RETURN(files["tls.crt"], pem_of(holder));
  ASSIGN_OR_RETURN(files["tls.key"], Written(write_key));
  std::string token(kTokenBytes, '\0');
  if (RAND_bytes(reinterpret_cast<unsigned char*>(token.data()), kTokenBytes) != 1) {
    return OpenSslError();
  }
  files["token"] = absl::BytesToHexString(token) + "\n";
  return files;
}

absl::Status CheckIssued(const std::filesystem::path& directory,
                         const std::vector<std::string>& hosts) {
  ASSIGN_OR_RETURN(const Tls tls,
                   ReadTls({directory / "ca.crt", directory / "tls.crt", directory / "tls.key"}));
  for (const std::string& host : hosts) RETURN_IF_ERROR(CheckValidForServer(tls, host));
  return ReadSomeTokens(directory / "token").status();
}

}  // namespace

absl::Status IssueCredentials(const std::filesystem::path& directory,
                              std::vector<std::string> hosts) {
  std::ranges::transform(hosts, hosts.begin(), WithoutBrackets);
  hosts.insert(hosts.end(), {"localhost", "127.0.0.1", "::1"});
  ASSIGN_OR_RETURN(const auto files, NewFiles(hosts));
  ASSIGN_OR_RETURN(const std::vector<std::string> present, ListDirectory(directory));
  if (std::ranges::any_of(present, [&](const std::string& name) { return files.contains(name); })) {
    return Annotate(CheckIssued(directory, hosts),
                    Quoted(directory) + " already has credentials, which will not do");
  }
  RETURN_IF_ERROR(CreateDirectories(directory));
  std::vector<std::filesystem::path> written;
  absl::Cleanup undo = [&] {
    for (const std::filesystem::path& path : written) Remove(path).IgnoreError();
  };
  for (const auto& [name, content] : files) {
    RETURN_IF_ERROR(WriteNewFile(directory / name, content));
    written.push_back(directory / name);
  }
  std::move(undo).Cancel();
  return SyncDirectory(directory);
}

}  // namespace paramd::transport
