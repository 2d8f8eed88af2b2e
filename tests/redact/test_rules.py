"""Every credential here is made up, and put together from pieces so that no scanner takes it for a real one."""

import json
import random

import pytest
from msgspec import Struct

from firstfault import redact
from firstfault.events.failure import Error, Raised
from firstfault.events.job import Launched

WORD = "marlinfish"
MIXED = "Tr0ub4dor"
HEX = "0a1b2c3d4e" * 4
RANDOM = "q7Zr2LmX9vB4nK8pW3sT5yHc"
SLASHED = "Wq9rXUtnFEMI/K7MDENG+bPxRfiCYq3w5e7r9t1Z"
UUID = "3f2a9c1b-7d4e-4f60-b182-93a4b5c6d7e8"
KEY_LINE = ("MIIEvQ9BADaNBgk7hkiG" + RANDOM * 2)[:64]
BEGIN, END = (f"-----{edge} RSA PRIVATE " + "KEY-----" for edge in ("BEGIN", "END"))

# `@@` stands for the credential. With these names, any value is one.
ANY_VALUE = r"""
DB_PASSWORD=@@
export HF_TOKEN="@@"
declare -x WANDB_API_KEY="@@"
+ PGPASSWORD=@@ psql -h db
MYSQL_PWD=@@
SMTP_PASS=@@
LDAP_BIND_PW=@@
DB_PASSWORD_PROD=@@
dbpass=@@
ALERT_WEBHOOK_URL=https://example.com/hook/@@
login failed for ana with password '@@'
user.set_password("@@")
{\u0022password\u0022:\u0022@@\u0022}
"https:\/\/ana:@@@example.com"
url=https%3A%2F%2Fana%3A@@%40example.com
cannot reach ana:@@@db.example.com:5432
SSHPASS=@@
MY_SERVICE_TOKEN=@@
FIRSTFAULT_TOKEN=@@
WANDB_KEY=@@
AWS_SESSION_TOKEN=@@
AZURE_STORAGE_KEY=@@
OSS_ACCESS_KEY_SECRET=@@
TENCENTCLOUD_SECRET_KEY=@@
AISTUDIO_ACCESS_TOKEN=@@
environ({'PATH': '/bin', 'HF_TOKEN': '@@', 'HOME': '/root'})
os.environ["OPENAI_API_KEY"] = "@@"
Namespace(lr=0.1, db_password='@@')
Config(password=b'@@', port=5)
Settings(api_key=SecretStr('@@'))
password: str = "@@"
TrainingArguments(hub_token=@@, lr=0.1)
connect(host=db, password=@@)
OrderedDict([('password', '@@')])
{"password" : "@@"}
{"user":"ana","clientSecret":"@@"}
"{\"password\": \"@@\"}"
"{\\\"password\\\": \\\"@@\\\"}"
{&quot;password&quot;: &quot;@@&quot;}
{'api_keys': ['abcdef', '@@']}
{"name": "DB_PASSWORD", "value": "@@"}
{"name":"DB_PASSWORD","value":"@@"}
{:password => "@@"}
password: @@
password : @@
  wandb_api_key:     @@
login failed with password: @@ for ana
  api_key ................ @@
aws_secret_access_key = @@
spark.hadoop.fs.s3a.secret.key=@@
//registry.example.com/:_authToken=@@
<password>@@</password>
<name>fs.oss.accessKeySecret</name><value>@@</value>
train.py --password @@ --lr 0.1
train.py --hf-token=@@
train.py --token @@
TOKEN=@@
train.py +logger.wandb.api_key=@@
['train.py', '--api_key', '@@']
Server=db;Uid=ana;Pwd=@@;Encrypt=yes
host=db user=ana password=@@ dbname=runs
jdbc:mysql://db/runs?user=ana&password=@@&ssl=true
DefaultEndpointsProtocol=https;AccountKey=@@;EndpointSuffix=example.com
next=%2Flogin%3Fpassword%3D@@%26x%3D1
b'user=ana\npassword=@@\nport=5'
postgresql://ana:@@@db.example.com:5432/runs
redis://:@@@cache:6379/0
https_proxy=http://ana:@@@10.0.0.1:3128
mongodb+srv://ana@example.com:@@@db1,db2/runs
pip install git+https://oauth2:@@@example.com/x.git
ana:@@@tcp(db:3306)/runs
Authorization: Bearer @@
{'Authorization': 'Token @@'}
[('Authorization', 'Basic @@')]
Proxy-Authorization: Basic @@
curl -H "X-Api-Key: @@" https://example.com
PRIVATE-TOKEN: @@
Ocp-Apim-Subscription-Key: @@
API key: @@
curl -sS -u ana:@@ https://example.com
['curl', '--user', 'ana:@@', 'https://example.com']
wget --http-password=@@ https://example.com
docker login -u ana -p @@ example.com
['docker', 'login', '-p', '@@']
echo @@ | docker login --password-stdin
az login --service-principal -u app -p @@
sshpass -p '@@' ssh node1
mysql -h db -u ana -p@@ runs
redis-cli -h cache -a @@
twine upload -u ana -p @@ dist/x.whl
lftp -u ana,@@ example.com
ossutil64 config -e example.com -i id -k @@
obsutil config -i=id -k=@@
coscmd config -a id -s @@
mc alias set store https://example.com ana @@
machine example.com login ana password @@
requests.get(url, auth=('ana', '@@'))
HTTPBasicAuth("ana", "@@")
smtp.login('ana', '@@')
CREATE USER ana IDENTIFIED BY '@@'
数据库密码：@@，请检查
密钥=@@
""".strip().splitlines()

# With these, only a value that a machine made up.
RANDOM_VALUE = r"""
token=@@
Using token @@ to log in
key: @@
wandb.login(key='@@')
wandb login @@
wandb login --relogin --host=https://example.com @@
Command '['wandb', 'login', '@@']' returned non-zero exit status 1.
swanlab login -k @@
huggingface-cli login --token @@
from_pretrained(name, use_auth_token='@@')
Incorrect API key provided: @@.
your api key is @@
aws configure set aws_secret_access_key @@
ENV COMET_API_KEY @@
| hf_token | @@ |
API_KEY_OPENAI=@@
SECRET_KEY_BASE=@@
MAPS_KEY=@@
QIANFAN_AK=@@
BOS_SK=@@
{'ak': 'x', 'sk': '@@'}
GITHUB_PAT=@@
AccessKeyId=@@
credentials=@@
"auth": "@@"
git clone https://@@@example.com/x.git
GET https://example.com/a.bin?X-Amz-Signature=@@&x=1
https://example.com/a?sv=2024&sig=@@
https://example.com/a?OSSAccessKeyId=id&Signature=@@
https://example.com/robot/send?access_token=@@
https://example.com/cgi-bin/webhook/send?key=@@
http://localhost:8888/lab?token=@@
https://hooks.slack.com/services/T000/B000/@@
https://open.feishu.cn/open-apis/bot/v2/hook/@@
https://api.telegram.org/bot12345:@@/sendMessage
Cookie: theme=dark; sid=@@
Set-Cookie: sessionid=@@; Path=/
sent Bearer @@
""".strip().splitlines()

SHAPES = [
    *(prefix + RANDOM for prefix in ("hf_", "ghp_", "github_pat_", "glpat-", "sk-", "sk-ant-api03-", "xoxb-", "gsk_")),
    *(prefix + RANDOM for prefix in ("nvapi-", "pypi-", "wandb_v1_", "ya29.", "hvs.", "dckr_pat_", "LTAI", "AKID")),
    "AKIA" + "ABCD2345" * 2,
    "AIza" + (RANDOM * 2)[:35],
    "dapi" + HEX[:32],
    "ms-" + UUID,
    f"eyJ{RANDOM}.eyJ{RANDOM}.{RANDOM}",
    f"bce-v3/ALTAK-{RANDOM}/{HEX}",
]

READABLE = r"""
pad_token=0, eos_token_id=151643, max_tokens=4096, max_new_tokens: 512
pad_token='[PAD]' eos_token='<|im_end|>' bos_token='<s>' unk_token=unk pad_token=eos_token
{'additional_special_tokens': ['<extra_id_0>'], 'image_token': '<image1>'}
train.py --tokenizer path/to/llama3 --tokenizer-type GPT2BPETokenizer --tokens-per-batch 4096
TOKENIZERS_PARALLELISM=false MAX_TOKENS=100000 PAD_TOKEN=endoftext
step 10 | tokens/s: 12345.6 | sec/token: 1.2e-05 | loss_per_token=2.31 | token_acc=0.93
Unexpected token: foo
token='Ġthe' token=151643 token: hello
KeyError: 'HF_TOKEN'
dict_keys(['token', 'label', 'password', 'username'])
Pass `token=True` or use_auth_token=True, or set HF_TOKEN=<your token>
export WANDB_API_KEY=$KEY HF_TOKEN=${HF_TOKEN} API_KEY=$(cat key) OPENAI_API_KEY=YOUR_API_KEY
hub_token=<HUB_TOKEN>, password=None, secret='', api_key=null
HF_TOKEN= python train.py
client = OpenAI(api_key=api_key, secret=args.secret, password=os.environ['PW'])
login(token=hf_token, password=get_password(), api_key=self.key)
def connect(password: str, api_key: Optional[str] = None):
if password == other:
url = f"https://{user}:{password}@{host}/db"
invalid password: authentication failed
FATAL: password authentication failed for user "ana"
api_key: Field required
InvalidPassword: credentials do not match
wandb: ERROR api_key not configured (no-tty). call wandb.login(key=[your_api_key])
LocalTokenNotFoundError: Token is required (`token=True`), but no token found
/etc/passwd: Read-only file system
Permission denied (publickey,password).
ssh -o PasswordAuthentication=no -p 2222 node1
PWD=/home/ana/project OLDPWD=/ SSH_AUTH_SOCK=/tmp/ssh-q7Zr2LmX9vB4/agent.1
GOOGLE_APPLICATION_CREDENTIALS=/secrets/key.json private_key=~/.ssh/id_rsa
--password-file pw.txt --token-path tokens.bin --secret_name prod-db --api-key-env MY_KEY
train.py --use-auth-token train.json --no-password run2 --api-key --verbose
File "/usr/lib/python3.11/secrets.py", line 5, in token_hex
token.py:12: UserWarning: secrets.choice is slow
Missing key layer1.0.conv1.weight2a3b, key='model.layers.0.fc1a2b3c'
Missing key(s) in state_dict: "encoder.layer.0.attention.self.key.weight"
key=base_model.model.layers.31.self_attn.q_proj.lora_A.weight
key_padding_mask=tensor([1]), num_key_value_heads=8, metric_key=top1_acc
cache_key=0a1b2c3d4e0a1b2c3d4e0a1b2c3d4e0a1b2c3d4e
key: checkpoints/llama2-7b-fp16/step_1000.pt
store->get('0') got error: wait timeout, keys: /default_pg/0//cuda//0
commit 3f2a9c1b7d4e5f60718293a4b5c6d7e8f9012345 in hf_hub_download
sha256:9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08
9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08
GPU-3f2a9c1b-7d4e-4f60-b182-93a4b5c6d7e8 rdzv_id=3f2a9c1b-7d4e-4f60-b182-93a4b5c6d7e8
cannot open /data/task-20240101-baseline-large-v2/sk-learn-compatible-estimator
tcp://10.0.0.1:29500 and https://example.com:8080/a@b and git@example.com:a/b.git
docker://example.com/image:v1@sha256:9f86d081884c7d659a2f
docker run -p 8080:80 -u 1000:1000 image
mkdir -p out && python -u train.py -k 5
mysql -u ana -p runs
NUM_PASS=10 forward_pass=12ms first pass: 3 of 4, pass@1: 0.52, bypass=always
author=ana signal=SIGKILL signature=(x, y) session: 3
Basic configuration for the Bearer authentication scheme
Signal 11 (SIGSEGV) received by PID 4242 on login-node-01
密码错误，请重试
Set `HF_TOKEN`: anonymous requests have a lower limit
password: Optional[Text]
deepspeed.launcher.launch --world_info=eyJsb2NhbGhvc3QiOiBbMCwgMSwgMiwgMywgNCwgNSwgNiwgN119
""".strip().splitlines()


def check(form, secret):
    masked = redact.text(form.replace("@@", secret, 1))
    assert "***" in masked
    assert not any(secret[at : at + 5] in masked for at in range(len(secret) - 4)), masked
    assert redact.text(masked) == masked


@pytest.mark.parametrize("form", ANY_VALUE)
def test_any_value_in_a_telling_place_is_masked(form):
    for secret in (
        WORD,
        MIXED,
        HEX,
        SLASHED,
        "/" + SLASHED,
        "$ummer2024!",
        "ab&Tr0#b4d*r",
        "48151623",
        "top_drawer1",
        "Wint(20)4",
    ):
        check(form, secret)


@pytest.mark.parametrize("form", RANDOM_VALUE)
def test_a_random_value_in_a_likely_place_is_masked(form):
    for secret in (HEX, RANDOM, UUID):
        check(form, secret)


@pytest.mark.parametrize("token", SHAPES)
def test_a_token_of_known_shape_needs_no_name(token):
    for form in ("@@", "401 for '@@'.", r"b'got:\n@@'", "next=x%3D@@", "\x1b[31m@@\x1b[0m", "使用@@登录", "x_@@"):
        check(form, token)


@pytest.mark.parametrize("line", READABLE)
def test_a_near_miss_stays_readable(line):
    assert redact.text(line) == line


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("f(password='two words', lr=1)", "f(password='***', lr=1)"),
        ("f(password=hunter2, lr=1)", "f(password=***, lr=1)"),
        ("""{"password": "it's \\" so", "lr": 1}""", '{"password": "***", "lr": 1}'),
        ("password='cut sho\nnext", "password='***\nnext"),
        ("password: correct horse battery\nlr: 1", "password: ***\nlr: 1"),
        ("DB_PASSWORD=my_top_secret --password testing", "DB_PASSWORD=*** --password ***"),
        ("password: something\nsecret: missing", "password: ***\nsecret: missing"),
        ("password: >-\n  hunter2\nlr: 1", "password: >-\n  ***\nlr: 1"),
        ("- name: HF_TOKEN\n  value: abc\n", "- name: HF_TOKEN\n  value: ***\n"),
        ("?password=a&b&user=ana", "?password=***&user=ana"),
        ("postgres://ana:p@ss,word@db/runs", "postgres://ana:***@db/runs"),
        ("\x1b[1mHF_TOKEN\x1b[0m=\x1b[32mabc\x1b[0m ok", "\x1b[1mHF_TOKEN\x1b[0m=\x1b[32m***\x1b[0m ok"),
        (f"ana,AKIA{'ABCD2345' * 2},{SLASHED}", "ana,***,***"),
        (f"{BEGIN}\n{KEY_LINE}\nAb==\n{END}\nok", f"{BEGIN}\n***\n***\n{END}\nok"),
        (f"[rank0]: {BEGIN}\n[rank0]: {KEY_LINE}\nKeyError: 1", f"[rank0]: {BEGIN}\n[rank0]: ***\nKeyError: 1"),
        (json.dumps(f"{BEGIN}\n{KEY_LINE}\nAb==\n{END}"), json.dumps(f"{BEGIN}\n***\n***\n{END}")),
        (f"12:00:01 {KEY_LINE}", "12:00:01 ***"),
        ("İ \udcff password=hunter2 显存", "İ \udcff password=*** 显存"),
    ],
)
def test_only_the_credential_goes_and_every_line_stays(text, masked):
    assert redact.text(text) == masked


def test_a_long_text_is_masked_like_its_lines():
    lines = [form.replace("@@", RANDOM, 1) for form in ANY_VALUE + RANDOM_VALUE] + SHAPES + READABLE
    assert redact.text("\n".join(lines)).split("\n") == [redact.text(line) for line in lines]


def test_any_jumble_of_pieces_keeps_its_line_breaks():
    pieces = [
        *"\n\r\t \\'\"=:,<>[(@/|\udcff显İ",
        "\x1b[0m",
        "</",
        "://",
        "password",
        "--token",
        "cookie",
        HEX,
        BEGIN,
        END,
    ]
    chance = random.Random(0)
    for _ in range(5_000):
        words = chance.choices(pieces, k=chance.randint(0, 14))
        text = "".join(words)
        masked = redact.text(text)
        assert [c for c in masked if c in "\r\n"] == [c for c in text if c in "\r\n"]
        assert len(redact.command(words)) == len(words)


def test_a_cut_hides_no_credential_if_what_came_before_is_given():
    whole = f"at postgres://ana:{MIXED}@db/runs"
    for cut in range(len(whole)):
        assert not set(redact.text(whole[cut:], before=whole[:cut])) & set("T04")


@pytest.mark.parametrize(
    ("words", "masked"),
    [
        (["t.py", "--password", "two words", "--lr", "1"], ["t.py", "--password", "***", "--lr", "1"]),
        (["--password=a, b", "--api-key", "-x7(y"], ["--password=***", "--api-key", "***"]),
        (["env", "DB_PASS=a b", "--env=HF_TOKEN=c d"], ["env", "DB_PASS=***", "--env=HF_TOKEN=***"]),
        (["sh", "-c", "HF_TOKEN=abc python t.py"], ["sh", "-c", "HF_TOKEN=*** python t.py"]),
        (["sshpass", "-p", "two words", "ssh"], ["sshpass", "-p", "***", "ssh"]),
        (["curl", "-u", "ana:pw", ""], ["curl", "-u", "ana:***", ""]),
        (["--config", '{"secret": "x y", "lr": 1}'], ["--config", '{"secret": "***", "lr": 1}']),
        (
            ["--name", "two words", "--api-key", "--pad-token", "0"],
            ["--name", "two words", "--api-key", "--pad-token", "0"],
        ),
    ],
)
def test_a_command_is_masked_word_by_word(words, masked):
    assert redact.command(words) == tuple(masked)


def test_data_is_masked_at_any_depth():
    class Box(Struct):
        key: str
        inner: list[object]

    def box(secret):
        raised = Raised(error=Error("E", f"password={secret}"), facts={"api_key": secret, "lr": "0.1"})
        return Box(HEX, [raised, Launched(mode="run", command=("--secret", f"{secret}"), cwd="/"), {1: (None, 2.0)}])

    assert redact.data(box(WORD)) == box("***")
