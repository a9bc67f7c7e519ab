"""TLS certificates, credentials and ACLs for the tests' dedicated servers."""

import subprocess

from confluent_kafka.admin import (
    AclBinding,
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    ResourcePatternType,
)

from scripts import servers
from tests.support import wait_until

USERNAME = "worker"
PASSWORD = "correct-horse"


class Certificates:
    """One self-signed certificate that the CA, the server and the client all use."""

    def __init__(self, directory, subject_name="IP:127.0.0.1"):
        self.certificate_path = directory / "certificate.pem"
        self.key_path = directory / "key.pem"
        #: The key followed by the certificate.
        self.keystore_path = directory / "keystore.pem"
        command = [
            servers.find_program("openssl", "apt install openssl"),
            *("req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
            *("-nodes", "-days", "2"),
            *("-subj", "/CN=test", "-addext", f"subjectAltName={subject_name}"),
            *("-keyout", self.key_path, "-out", self.certificate_path),
        ]
        subprocess.run(command, check=True, capture_output=True)
        self.keystore_path.write_text(self.key_path.read_text() + self.certificate_path.read_text())

    def build_redis_options(self, port):
        """Return server options that require mutual TLS on `port`, also between servers."""
        return [
            "port 0",
            f"tls-port {port}",
            f"tls-key-file {self.key_path}",
            f"tls-cert-file {self.certificate_path}",
            f"tls-ca-cert-file {self.certificate_path}",
            "tls-replication yes",
            "tls-cluster yes",
        ]

    @property
    def redis_query(self):
        """The query string with which a `rediss://` URL uses this certificate."""
        return (
            f"ssl_ca_certs={self.certificate_path}&ssl_certfile={self.certificate_path}"
            f"&ssl_keyfile={self.key_path}"
        )


class SecuredKafkaServer(servers.KafkaServer):
    """A Kafka with ACLs, and with SSL and SASL_SSL listeners besides the plaintext one."""

    def __init__(self, directory, settings, certificates):
        ports = {protocol: servers.allocate_port() for protocol in ("SSL", "SASL_SSL")}
        super().__init__(
            directory,
            settings | _build_security_settings(certificates),
            listeners=ports,
            format_options=["--add-scram", f"SCRAM-SHA-512=[name={USERNAME},password={PASSWORD}]"],
        )
        #: By security protocol.
        self.addresses = {protocol: f"127.0.0.1:{port}" for protocol, port in ports.items()}


def _build_security_settings(certificates):
    package = "org.apache.kafka.common.security"
    listener = "listener.name.sasl_ssl"
    plain_config = f'{package}.plain.PlainLoginModule required user_{USERNAME}="{PASSWORD}";'
    return {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": certificates.keystore_path,
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": certificates.certificate_path,
        "ssl.client.auth": "required",  # Applies to the SSL listener only.
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512",
        f"{listener}.plain.sasl.jaas.config": plain_config,
        f"{listener}.scram-sha-512.sasl.jaas.config": f"{package}.scram.ScramLoginModule required;",
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "allow.everyone.if.no.acl.found": "true",
        "super.users": "User:ANONYMOUS",
    }


def build_sasl_environment(certificates, mechanism="SCRAM-SHA-512", password=PASSWORD):
    """Return the environment variables with which a worker logs in to the SASL_SSL listener."""
    return {
        "STREAM_NB_KAFKA_SECURITY_PROTOCOL": "SASL_SSL",
        "STREAM_NB_KAFKA_SSL_CA_LOCATION": str(certificates.certificate_path),
        "STREAM_NB_KAFKA_SASL_MECHANISM": mechanism,
        "STREAM_NB_KAFKA_SASL_USERNAME": USERNAME,
        "STREAM_NB_KAFKA_SASL_PASSWORD": password,
    }


def deny_operation(admin, resource_type, prefix, operation=AclOperation.WRITE):
    """Deny `USERNAME` only `operation` on the resources whose names start with `prefix`.

    Returns a function that removes the denial.
    """
    scope = (resource_type, prefix, ResourcePatternType.PREFIXED, f"User:{USERNAME}", "*")
    allow_acl = AclBinding(*scope, AclOperation.ALL, AclPermissionType.ALLOW)
    deny_acl = AclBinding(*scope, operation, AclPermissionType.DENY)
    deny_filter = AclBindingFilter(*scope, operation, AclPermissionType.DENY)
    for creation in admin.create_acls([allow_acl, deny_acl]).values():
        creation.result()
    wait_until(lambda: admin.describe_acls(deny_filter).result(), "the ACL")

    def remove_denial():
        for deletion in admin.delete_acls([deny_filter]).values():
            deletion.result()

    return remove_denial
