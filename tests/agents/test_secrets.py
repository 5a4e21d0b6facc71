"""The filter: what it masks, and what it leaves readable."""

import pytest

from backfold.agents.secrets.masking import MASK, masked

RANDOM, CHOSEN, WORDS = "Jd83nQx5Wb7r", "Winter2031!", "plumtreehouse"
LONG = "9fK2mZq81LxTb4Vn0RcY7uHs3WdE6gPa"
# In each of these, § is a secret whatever it looks like.
ANY_VALUE = [
    ("a.py", 'DB_PASSWORD = "§"'),
    ("a.py", "password: Optional[str] = '§'  # for now"),
    ("a.py", 'connect(user="app", passwd="§", port=1)'),
    ("a.py", 'app.config["SECRET_KEY"] = b"§"'),
    ("a.py", 'PASSWORD = (\n    "§"\n)'),
    ("a.py", 'password = SecretStr("§")'),
    ("a.py", 'password = """§"""'),
    ("a.py", 'if password == "§":'),
    ("a.py", 'body = "{\\"password\\": \\"§\\"}"'),
    ("a.py", 'URL = "postgresql://app:§@db/app"'),
    ("a.ts", "const options = { clientSecret: `§`, retries: 2 };"),
    ("a.go", 'var dbPassword string = "§"'),
    ("a.go", 'apiKey := "§"'),
    ("a.go", 'sql.Open("mysql", "app:§@tcp(db)/app")'),
    ("a.c", 'char password[] = "§";'),
    ("a.php", "'password' => '§',"),
    ("a.cs", 'Open("Server=db;User Id=app;Password=§;Pooling=true")'),
    ("a.sql", "CREATE USER app IDENTIFIED BY '§';"),
    ("a.sql", "ALTER ROLE app WITH PASSWORD '§';"),
    ("a.tf", 'master_password   = "§"'),
    ("a.json", '{"user":"app","password":"§"}'),
    ("a.json", '{"name": "DB_PASSWORD", "value": "§"}'),
    ("a.yml", "db:\r\n  POSTGRES_PASSWORD: § # ours\r\n"),
    ("a.yml", "environment:\n  - MYSQL_PWD=§\n"),
    ("a.yml", "- name: SMTP_PASS\n  value: §\n- name: HOST"),
    ("a.yml", "password: >-\n  §\nuser: app"),
    ("a.ini", "İ = 1\npassword = §"),
    ("a.properties", "spring.datasource.password=§"),
    ("a.toml", 'cache = "redis://:§@cache:6379"'),
    ("a.xml", "<server><password>§</password></server>"),
    ("a.config", '<add key="SmtpPassword" value="§" />'),
    ("a.plist", "<key>Password</key>\n<string>§</string>"),
    ("a.sh", "export API_TOKEN=§"),
    ("a.sh", "PGPASSWORD=§ psql -h db"),
    ("a.sh", "tool --password=§ --verbose"),
    ("a.sh", "mysql -u app -p§ shop"),
    ("a.sh", "curl -s -u app:§ localhost"),
    ("Dockerfile", "ENV ADMIN_PASSWORD=§"),
    ("README.md", "Run it with `DB_PASSWORD=§`."),
    ("", "Set DB_PASSWORD=§ for staging"),
]
# Here only its look tells the value from a word or a variable.
RANDOM_VALUE = [
    ("a.py", 'os.getenv("DB_PASSWORD", "§")'),
    ("a.py", "# password: §"),
    ("a.py", 'STRIPE_KEY = "§"'),
    ("a.py", 'token = "§"'),
    ("a.py", 'API_KEY_STAGING = "§"'),
    ("a.py", 'headers = {"Authorization": "Bearer §"}'),
    ("a.js", 'const password = process.env.PASSWORD || "§";'),
    ("a.java", 'source.setPassword("§");'),
    ("a.php", "define('DB_PASSWORD', '§');"),
    ("a.http", "Authorization: Basic §"),
    ("a.sh", 'curl -H "X-Api-Key: §" "localhost/?access_token=§&a=1"'),
    ("a.sh", "git clone https://§@host/a.git"),
    ("a.sh", "login --password § --user app"),
    ("a.yml", "password: ${DB_PASSWORD:-§}"),
    ("redis.conf", "requirepass §"),
    ("Dockerfile", "ENV DB_PASSWORD §"),
    ("locales/en.yml", "password: §"),
    ("", "Change the password to §."),
]


@pytest.mark.parametrize("value", [RANDOM, CHOSEN, WORDS])
@pytest.mark.parametrize("name, text", ANY_VALUE)
def test_the_value_of_a_secret_name_is_masked_and_nothing_else(name, text, value):
    assert masked(text.replace("§", value), name) == text.replace("§", MASK)


@pytest.mark.parametrize("name, text", RANDOM_VALUE)
def test_a_random_value_near_a_secret_name_is_masked(name, text):
    assert masked(text.replace("§", LONG), name) == text.replace("§", MASK)


@pytest.mark.parametrize(
    "value",
    [
        "p@ss/w0rd#1",
        "a;b,c&d<9Z",
        "plum tree house boat",
        "83920174",
        "l*Hq$(&gU7*QJn3a",
        "$k$X^1HNh7RnB()^",
        "Tr0ub(4dor&3",
        "$2b$12$" + LONG,
        LONG * 99,
    ],
)
@pytest.mark.parametrize("name, text", [("a.yml", "password: §\n"), ("a.py", 'password = "§"\n')])
def test_an_odd_password_is_masked_whole(name, text, value):
    assert masked(text.replace("§", value), name) == text.replace("§", MASK)


@pytest.mark.parametrize(
    "token",
    [
        *("AKIA" + "Q7" * 8, "ghp_" + LONG + "abcd", "xoxb-" + LONG, "sk-proj-" + LONG, "sk_live_" + LONG),
        *("glpat-" + LONG, f"eyJ{LONG}.eyJ{LONG}.{LONG}"),
    ],
)
def test_a_token_is_known_by_its_shape(token):
    assert masked(f"use({token!r})", "a.py") == f"use({MASK!r})"


@pytest.mark.parametrize("between", ["\n", "\r\n", "\\n", '\\n"\n    "', "\n# "])
def test_a_private_key_is_masked_to_its_last_short_line(between):
    def key(*lines):
        return between.join(["-----BEGIN RSA " + "PRIVATE KEY-----", *lines, "-----END RSA PRIVATE KEY-----"])

    assert masked(key(LONG * 2, LONG * 2, "Zq8="), "a.py") == key(MASK, MASK, MASK)


ORDINARY = {
    "a.py": """
password = request.form["password"]
password = os.environ["DB_PASSWORD"]
api_key = os.getenv("API_KEY", "")
def login(user: str, password: str, token: Token | None = None) -> None: ...
connect(password=password, secret=self.secret2, api_key=key_v2)
password = getpass("Password: ") + input("Again: ")
password = base64.b64decode(password1)
ENV_API_KEY = "OPENAI_API_KEY"
ACCESS_TOKEN = "access_token"
fields = ["password", "username"]
errors = {"password": "Must have 8 characters"}
api_key = "your-api-key-here"
token = "identifier"
password_field = "login_pw"
url = f"postgresql://{user}:{password}@{host}:5432/db"
url = "postgresql://user:password@localhost/db"
link = "http://localhost:8000/@me"
query = "password=" + password + "&user=" + user
headers = {"Authorization": f"Bearer {token}"}
if text.startswith("-----BEGIN PRIVATE KEY-----"): load_private_key(text)
""",
    "a.ts": """
interface Login { password: string; apiKey?: Secret }
const type = hidden ? "password" : "search";
fetch(url, { credentials: "same-origin", password: form.password });
""",
    "a.yml": """
password: ${DB_PASSWORD}
api_key: ${{ secrets.API_KEY }}
secret: "{{ vault_secret }}"
password: <password>
password: !Ref DatabasePassword
password: changeme
password: null
password:
  type: string
password_file: /run/secrets/db
secretName: web-tls-2
id-token: write
max_tokens: 4096
""",
    "a.sh": 'PASSWORD=$1\nTOKEN="$(cat file)"\nmysql -p"$PASSWORD"\ndocker login --password-stdin\n',
    "package.json": '{"generate-password": "^1.7.0", "next-auth": "5.0.0-beta.25"}',
    "locales/de.json": '{"password": "Kennwort"}',
    "a.md": "Password: whatever you chose earlier.\nThe token is sha256-based. Use Basic authentication.",
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_text_stays_as_it_is(name):
    assert masked(ORDINARY[name], name) == ORDINARY[name]
