"""Servers that stand where a coordinator should, and keep all that a client tells them."""

import contextlib
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import trustme

from ringfold_protos.protocol import rpc, trust
from ringfold_protos.v1.coordinator_pb2 import Introduction
from ringfold_server.serving import self_signed


def echo(request):
    return request


def claim_to_be_open(_):
    return Introduction(asks_for_no_token=True).SerializeToString()


def pass_on_to(address, *, certificate=None):
    """Asks the real coordinator for the answer, perhaps under the name of its own certificate."""

    def answer(request):
        changed = Introduction.FromString(request)
        changed.fingerprint = certificate or changed.fingerprint
        with grpc.insecure_channel(address) as channel:
            return channel.unary_unary(rpc.method("Introduce"))(changed.SerializeToString(), 30)

    return answer


@contextlib.contextmanager
def impostor(introduce=echo, name=trust.SERVER_NAME, listen="127.0.0.1:0", authority=None):
    """Yields its address, and a list of each call's method, metadata and first request.

    It has a certificate for `name`, or speaks clear text if that is None.
    """

    class Handler(grpc.GenericRpcHandler):
        def service(self, details):
            def handle(requests, context):
                request = next(requests)
                heard.append((details.method, dict(details.invocation_metadata), request))
                try:
                    yield introduce(request)
                except grpc.RpcError as error:
                    context.abort(error.code(), error.details())

            return grpc.stream_stream_rpc_method_handler(handle)

    heard = []
    with ThreadPoolExecutor(2) as threads:
        server = grpc.server(threads, [Handler()])
        if name is None:
            port = server.add_insecure_port(listen)
        else:
            port = server.add_secure_port(
                listen, grpc.ssl_server_credentials([_pair_for(name, authority)])
            )
        server.start()
        try:
            yield f"{listen.rpartition(':')[0]}:{port}", heard
        finally:
            server.stop(0).wait()


def _pair_for(name, authority):
    if name != trust.SERVER_NAME:
        issued = (authority or trustme.CA()).issue_cert(name)
        return issued.private_key_pem.bytes(), issued.cert_chain_pems[0].bytes()
    with tempfile.TemporaryDirectory() as folder:
        self_signed.write(certificate := Path(folder, "crt"), key := Path(folder, "key"))
        return key.read_bytes(), certificate.read_bytes()
