"""The part of AlpaSim's gRPC protocol that a driver needs. A reader skips all other fields."""

from types import SimpleNamespace

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

RUNTIME, DRIVER = "RuntimeService", "egodriver.EgodriverService"
MAX_MESSAGE_BYTES = 2**25

# Each field is NUMBER:NAME:TYPE, with * if it is repeated. Messages' names are not sent.
_MESSAGES = {
    "Empty": "",
    "Version": "1:version_id:string 2:git_hash:string",
    "Vec3": "1:x:float 2:y:float 3:z:float",
    "Quat": "1:w:float 2:x:float 3:y:float 4:z:float",
    "Pose": "1:vec:Vec3 2:quat:Quat",
    "PoseAtTime": "1:pose:Pose 2:timestamp_us:fixed64",
    "Trajectory": "1:poses:PoseAtTime*",
    "Session": "1:session_uuid:string",
    "Image": "3:frame_end_us:fixed64 4:image_bytes:bytes 5:logical_id:string",
    "ImageRequest": "1:session_uuid:string 3:camera_image:Image",
    "EgomotionRequest": "1:session_uuid:string 3:trajectory:Trajectory",
    "Route": "1:waypoints:Vec3* 2:timestamp_us:fixed64",
    "RouteRequest": "1:session_uuid:string 3:route:Route",
    "GroundTruth": "1:trajectory:Trajectory 2:timestamp_us:fixed64",
    "GroundTruthRequest": "1:session_uuid:string 2:ground_truth:GroundTruth",
    "DriveRequest": "1:session_uuid:string 3:time_now_us:fixed64 4:time_query_us:fixed64",
    "DriveResponse": "2:trajectory:Trajectory 4:terminate_session:bool",
    "Clip": "1:clip_id:string",
    "Source": "1:clip:Clip",
    "Scene": "4:source:Source",
    # Older runtimes read `scenario_id`, and newer ones `scene` and `random_seed`.
    "RolloutSpec": "1:scenario_id:string 2:nr_rollouts:uint32 3:session_uuids:string* "
    "5:random_seed:fixed64 6:scene:Scene",
    "Address": "1:ip:string 2:port:uint32",
    "SimulationRequest": "1:available_drivers:Address* 2:rollout_specs:RolloutSpec* "
    "3:n_concurrent_per_driver:uint32",
    "Metric": "1:key:string 2:value:double",  # a map's entries are sent as such messages
    "RolloutReturn": "2:success:bool 4:error:string 6:aggregated_metrics:Metric*",
    "SimulationReturn": "6:rollout_returns:RolloutReturn*",
}


def _classes() -> SimpleNamespace:
    """In a pool of their own, so that AlpaSim's package can be loaded beside them."""
    file = descriptor_pb2.FileDescriptorProto(name="alpasim.proto", syntax="proto3")
    kinds = descriptor_pb2.FieldDescriptorProto
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, field_name, kind in (each.split(":") for each in fields.split()):
            label = kinds.LABEL_REPEATED if kind.endswith("*") else kinds.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=int(number), label=label)
            if (kind := kind.rstrip("*")) in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    (pool := descriptor_pool.DescriptorPool()).Add(file)
    described = {name: pool.FindMessageTypeByName(name) for name in _MESSAGES}
    return SimpleNamespace(**{n: message_factory.GetMessageClass(d) for n, d in described.items()})


messages = _classes()
DRIVER_METHODS = {  # the request and the reply of each
    "start_session": (messages.Session, messages.Empty),
    "close_session": (messages.Session, messages.Empty),
    "submit_image_observation": (messages.ImageRequest, messages.Empty),
    "submit_egomotion_observation": (messages.EgomotionRequest, messages.Empty),
    "submit_route": (messages.RouteRequest, messages.Empty),
    "submit_recording_ground_truth": (messages.GroundTruthRequest, messages.Empty),
    "drive": (messages.DriveRequest, messages.DriveResponse),
    "get_version": (messages.Empty, messages.Version),
}
