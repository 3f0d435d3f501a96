"""A stand-in for W&B's server on loopback: enough of its API to create, resume and fill runs."""

import gzip
import json
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = {}
        self.lines = defaultdict(dict)
        """Each run's history by line number. As on the real server, a line can be written over."""
        self.deleted = {}
        """The HTTP status with which each deleted run is refused."""
        self.upload_status = 200

    def steps(self, run):
        rows = (json.loads(line) for _, line in sorted(self.lines[run].items()))
        return [row["trainer/global_step"] for row in rows if "val/accuracy" in row]

    def answer(self, path, request):
        if path.endswith("/file_stream"):
            if self.upload_status != 200:
                return self.upload_status, {}
            if chunk := request.get("files", {}).get("wandb-history.jsonl"):
                self.lines[path.split("/")[-2]].update(enumerate(chunk["content"], chunk["offset"]))
            return 200, {"exitcode": None, "limits": {}}
        query, given = request.get("query", ""), request.get("variables") or {}
        name = given.get("name") or given.get("id")
        if "upsertBucket" in query:
            if name in self.deleted:
                message = f"run {name} was previously created and deleted; try a new run id"
                return self.deleted[name], {"errors": [{"message": message}]}
            project = {"id": "1", "name": "advjury", "entity": {"id": "1", "name": "e"}}
            run = self.runs.setdefault(name, {"id": name, "name": name, "project": project})
            run.update({key: given[key] for key in ("config", "displayName") if given.get(key)})
            data = {"upsertBucket": {"bucket": run, "inserted": True}}
        elif "RunResumeStatus" in query:
            data = {"model": {"id": "1", "name": "advjury", "bucket": self._progress(name)}}
        elif "createRunFiles" in query:
            files = [
                {"name": file_name, "uploadUrl": f"{self.url}/upload"}
                for file_name in given["files"]
            ]
            data = {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        elif "viewer" in query:
            viewer = {"id": "1", "entity": "e", "username": "u", "flags": "{}"}
            data = {"viewer": viewer | {"teams": {"edges": []}}}
        else:
            data = {}
        return 200, {"data": data}

    def _progress(self, name):
        if name not in self.runs or name in self.deleted:
            return None
        lines = [line for _, line in sorted(self.lines[name].items())]
        return self.runs[name] | {
            "historyLineCount": len(lines),
            "historyTail": json.dumps(lines[-1:]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
            "summaryMetrics": "{}",
            "wandbConfig": '{"t": 1}',
        }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            content = gzip.decompress(content)
        request = json.loads(content) if self.command == "POST" else {}
        status, answer = self.server.answer(self.path, request)
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_PUT = do_POST

    def log_message(self, *arguments):
        pass
