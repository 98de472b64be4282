"""The suite's posteriors in Stan, vectorised as its manual advises, with the same parameters.

The data have `NAME_rows` and `NAME_columns` for each array. Text between `/*` and `*/` makes a hierarchy
non-centred, and is used only for the reference run.
"""

REGRESSION = """
data { int x_rows, x_columns; matrix[x_rows, x_columns] x; vector[x_rows] y; }
parameters { vector[x_columns] beta; real<lower=0> sigma; }
model { PRIOR y ~ normal_id_glm(x, 0, beta, sigma); }
"""
REGRESSION_PRIORS = {
    "arK": "beta ~ normal(0, 10); sigma ~ cauchy(0, 2.5);",
    "kidiq": "sigma ~ cauchy(0, 2.5);",
    "earnings": "",
    "mesquite": "",
    "sblrc": "beta ~ normal(0, 10); sigma ~ normal(0, 10);",
    "diamonds": "beta[2:] ~ std_normal(); beta[1] ~ student_t(3, 8, 10); sigma ~ student_t(3, 0, 10);",
}
RADON_DATA = "data { int floor_rows; array[floor_rows] int county; vector[floor_rows] floor, log_radon; }"
RADON_LKJ = """
parameters {
  vector[2] mu; vector<lower=0>[2] tau; cholesky_factor_corr[2] FACTOR; real<lower=0> sigma; matrix[85, 2] z;
}
model {
  matrix[85, 2] effects = z * diag_pre_multiply(tau, FACTOR)';
  vector[85] a = mu[1] + effects[:, 1], b = mu[2] + effects[:, 2];
  mu ~ normal(0, 5); tau ~ exponential(1); FACTOR ~ lkj_corr_cholesky(2); sigma ~ exponential(1);
  to_vector(z) ~ std_normal();
  log_radon ~ normal(a[county] + b[county] .* floor, sigma);
}
"""
MRP_DATA = """
data {
  int age_rows; vector[age_rows] previous_vote;
  array[age_rows] int state, region_full, age, edu, trial_count, success_count;
}
"""
MRP_PRIOR = """
  intercept ~ normal(0, 2.5); b ~ normal(0, 2.5);
  sigma_state ~ std_normal(); sigma_region_full ~ std_normal();
  sigma_age ~ std_normal(); sigma_edu ~ std_normal();
"""

PROGRAMS = {name: REGRESSION.replace("PRIOR", prior) for name, prior in REGRESSION_PRIORS.items()}
PROGRAMS["eight_schools"] = """
data { vector[8] y, sigma; }
parameters { vector[8] eta; real mu; real<lower=0> tau; }
model { eta ~ std_normal(); mu ~ normal(0, 5); tau ~ cauchy(0, 5); y ~ normal(mu + tau * eta, sigma); }
"""
PROGRAMS["garch"] = """
data { int y_rows; vector[y_rows] y; real sigma1; }
parameters { real mu; real<lower=0> alpha0; real<lower=0, upper=1> alpha1, u; }
model {
  real beta1 = (1 - alpha1) * u;
  vector[y_rows] variances, shocks = alpha0 + alpha1 * square(y - mu);
  variances[1] = square(sigma1);
  for (t in 2:y_rows) variances[t] = shocks[t - 1] + beta1 * variances[t - 1];
  y ~ normal(mu, sqrt(variances));
  target += log1m(alpha1);
}
"""
PROGRAMS["gp_pois_regr"] = """
data { int x_rows; array[x_rows] real x; array[x_rows] int k; }
parameters { real<lower=0> rho, alpha; vector[x_rows] eta; }
model {
  rho ~ gamma(25, 4); alpha ~ normal(0, 2); eta ~ std_normal();
  k ~ poisson_log(cholesky_decompose(add_diag(gp_exp_quad_cov(x, alpha, rho), 1e-10)) * eta);
}
"""
PROGRAMS["hmm_example"] = """
data { int y_rows; row_vector[y_rows] y; }
parameters { simplex[2] theta1, theta2; positive_ordered[2] mu; }
model {
  matrix[2, y_rows] emitted = -0.5 * square(append_row(y - mu[1], y - mu[2]));
  vector[2] from1 = log(theta1), from2 = log(theta2);
  real first = emitted[1, 1], second = emitted[2, 1];
  for (t in 2:y_rows) {
    real next = log_sum_exp(first + from1[1], second + from2[1]) + emitted[1, t];
    second = log_sum_exp(first + from1[2], second + from2[2]) + emitted[2, t];
    first = next;
  }
  mu ~ normal([3, 10], 1);
  target += log_sum_exp(first, second);
}
"""
PROGRAMS["low_dim_gauss_mix"] = """
data { int y_rows; vector[y_rows] y; }
parameters { ordered[2] mu; vector<lower=0>[2] sigma; real<lower=0, upper=1> theta; }
model {
  mu ~ normal(0, 2); sigma ~ normal(0, 2); theta ~ beta(5, 5);
  for (n in 1:y_rows)
    target += log_mix(theta, normal_lpdf(y[n] | mu[1], sigma[1]), normal_lpdf(y[n] | mu[2], sigma[2]));
}
"""
PROGRAMS["logistic"] = """
data { int x_rows, x_columns; matrix[x_rows, x_columns] x; array[x_rows] int y; }
parameters { vector[x_columns] beta; }
model { beta ~ normal(0, 5); y ~ bernoulli_logit_glm(x, 0, beta); }
"""
PROGRAMS["gaussian"] = """
data { int mean_rows; vector[mean_rows] mean; matrix[mean_rows, mean_rows] whitener; }
parameters { vector[mean_rows] x; }
model { target += -dot_self(whitener * (x - mean)) / 2; }
"""
PROGRAMS["volatility"] = """
data { int y_rows; vector[y_rows] y; }
parameters { real mu; real<lower=-1, upper=1> phi; real<lower=0> sigma; vector[y_rows] shocks; }
model {
  vector[y_rows] level = sigma * shocks;
  level[1] /= sqrt(1 - square(phi));
  for (t in 2:y_rows) level[t] += phi * level[t - 1];
  mu ~ cauchy(0, 10); sigma ~ cauchy(0, 5); shocks ~ std_normal();
  y ~ normal(0, exp((mu + level) / 2));
}
"""
PROGRAMS["football"] = """
data { int away_rows; array[away_rows] int host, away, home_goals, away_goals; }
parameters { real home, mu_att, mu_def; real<lower=0> tau_att, tau_def; vector[19] att, def; }
model {
  vector[20] attack = append_row(0, att), defence = append_row(0, def);
  home ~ normal(0, 100); mu_att ~ normal(0, 100); mu_def ~ normal(0, 100);
  tau_att ~ gamma(0.1, 0.1); tau_def ~ gamma(0.1, 0.1);
  att ~ normal(mu_att, inv_sqrt(tau_att)); def ~ normal(mu_def, inv_sqrt(tau_def));
  home_goals ~ poisson_log(home + attack[host] - defence[away]);
  away_goals ~ poisson_log(attack[away] - defence[host]);
}
"""
PROGRAMS["radon_intercept"] = f"""{RADON_DATA}
parameters {{ real mu_a, b; real<lower=0> sigma_a, sigma; vector[85] a; }}
model {{
  mu_a ~ normal(0, 10); b ~ normal(0, 10); sigma_a ~ exponential(1); sigma ~ exponential(1);
  a ~ normal(mu_a, sigma_a);
  log_radon ~ normal(a[county] + b * floor, sigma);
}}
"""
PROGRAMS["radon_centred"] = f"""{RADON_DATA}
parameters {{
  real mu_a, mu_b; real<lower=0> sigma_a, sigma_b, sigma;
  vector[85] a; vector/*<offset=mu_b, multiplier=sigma_b>*/[85] b;
}}
model {{
  mu_a ~ normal(0, 10); mu_b ~ normal(0, 10);
  sigma_a ~ exponential(1); sigma_b ~ exponential(1); sigma ~ exponential(1);
  a ~ normal(mu_a, sigma_a); b ~ normal(mu_b, sigma_b);
  log_radon ~ normal(a[county] + b[county] .* floor, sigma);
}}
"""
PROGRAMS["radon_lkj"] = RADON_DATA + RADON_LKJ.replace("FACTOR", "cholesky")
PROGRAMS["radon_pymc"] = f"""{RADON_DATA}{RADON_LKJ.replace("FACTOR", "L")}
generated quantities {{ vector[3] cholesky = [tau[1], tau[2] * L[2, 1], tau[2] * L[2, 2]]'; }}
"""
PROGRAMS["mrp"] = f"""{MRP_DATA}
parameters {{
  real intercept, b; real<lower=0> sigma_state, sigma_region_full, sigma_age, sigma_edu;
  vector[51] z_state; vector[5] z_region_full; vector[4] z_age, z_edu;
}}
model {{{MRP_PRIOR}
  z_state ~ std_normal(); z_region_full ~ std_normal(); z_age ~ std_normal(); z_edu ~ std_normal();
  success_count ~ binomial_logit(trial_count, intercept + b * previous_vote + (sigma_state * z_state)[state]
    + (sigma_region_full * z_region_full)[region_full] + (sigma_age * z_age)[age] + (sigma_edu * z_edu)[edu]);
}}
"""
PROGRAMS["mrp_centred"] = f"""{MRP_DATA}
parameters {{
  real intercept, b; real<lower=0> sigma_state, sigma_region_full, sigma_age, sigma_edu;
  vector/*<multiplier=sigma_state>*/[51] a_state; vector/*<multiplier=sigma_region_full>*/[5] a_region_full;
  vector/*<multiplier=sigma_age>*/[4] a_age; vector/*<multiplier=sigma_edu>*/[4] a_edu;
}}
model {{{MRP_PRIOR}
  a_state ~ normal(0, sigma_state); a_region_full ~ normal(0, sigma_region_full);
  a_age ~ normal(0, sigma_age); a_edu ~ normal(0, sigma_edu);
  success_count ~ binomial_logit(trial_count,
    intercept + b * previous_vote + a_state[state] + a_region_full[region_full] + a_age[age] + a_edu[edu]);
}}
"""
PROGRAMS["horseshoe"] = """
data { int y_rows, predictors_columns; matrix[y_rows, predictors_columns] predictors; vector[y_rows] y; }
parameters {
  real intercept; real<lower=0> sigma, tau, slab_variance;
  vector<lower=0>[predictors_columns] local; vector[predictors_columns] z;
}
model {
  vector[predictors_columns] squares = square(tau * local);
  sigma ~ std_normal(); tau ~ cauchy(0, 5.0 / (predictors_columns - 5) * sigma / sqrt(y_rows));
  slab_variance ~ inv_gamma(2, 8); local ~ cauchy(0, 1); z ~ std_normal(); intercept ~ std_normal();
  y ~ normal_id_glm(
    predictors, intercept, z .* sqrt(slab_variance * squares ./ (slab_variance + squares)), sigma);
}
"""
PROGRAMS["hsgp"] = """
data { int y_rows; matrix[y_rows, 25] basis; vector[25] frequencies; vector[y_rows] y; }
parameters { real<lower=0> amplitude, length_scale, sigma; vector[25] z; }
model {
  real height = amplitude * sqrt(sqrt(2 * pi()) * length_scale);
  amplitude ~ std_normal(); length_scale ~ inv_gamma(5, 0.5); sigma ~ std_normal(); z ~ std_normal();
  y ~ normal_id_glm(basis, 0, height * exp(-square(length_scale * frequencies) / 4) .* z, sigma);
}
"""
PROGRAMS["irt"] = """
data { int responses_rows, responses_columns; array[responses_rows, responses_columns] int responses; }
parameters {
  real mu_b; real<lower=0> sigma_b, sigma_a;
  vector[responses_columns] theta; vector<lower=0>[responses_rows] a; vector[responses_rows] b;
}
model {
  mu_b ~ normal(0, 2); sigma_b ~ normal(0, 2); sigma_a ~ std_normal(); theta ~ std_normal();
  a ~ lognormal(0, sigma_a); b ~ normal(mu_b, sigma_b);
  for (i in 1:responses_rows) responses[i] ~ bernoulli_logit(a[i] * (theta - b[i]));
}
"""
PROGRAMS["latent_gp"] = """
data { int x_rows; array[x_rows] real x; array[x_rows] int counts; }
parameters { real intercept; real<lower=0> amplitude, length_scale; vector[x_rows] z; }
model {
  matrix[x_rows, x_rows] covariance = add_diag(gp_matern52_cov(x, amplitude, length_scale), 1e-4);
  intercept ~ normal(1, 1); amplitude ~ std_normal(); length_scale ~ inv_gamma(5, 4); z ~ std_normal();
  counts ~ poisson_log(intercept + cholesky_decompose(covariance) * z);
}
"""
PROGRAMS["local_level"] = """
data { int y_rows; vector[y_rows] y; }
parameters { real<lower=0> sigma_level, sigma; vector[y_rows] level; }
model {
  sigma_level ~ std_normal(); sigma ~ std_normal();
  level ~ normal(append_row(0, level[:y_rows - 1]), sigma_level);
  y ~ normal(level, sigma);
}
"""
PROGRAMS["mixture"] = """
data { int y_rows; vector[y_rows] y; }
parameters { simplex[2] weights; ordered[2] means; vector<lower=0>[2] scales; }
model {
  means[1] ~ normal(0, 2); target += lognormal_lpdf(means[2] - means[1] | 0, 2); scales ~ std_normal();
  for (n in 1:y_rows) target += log_mix(
    weights[1], normal_lpdf(y[n] | means[1], scales[1]), normal_lpdf(y[n] | means[2], scales[2]));
}
"""
PROGRAMS["sp500_volatility"] = """
data { int returns_rows; vector[returns_rows] returns; }
parameters { real<lower=0> step, degrees_of_freedom; real level; vector[returns_rows] log_volatility; }
model {
  step ~ exponential(10); degrees_of_freedom ~ gamma(2, 0.1); level ~ std_normal();
  log_volatility ~ normal(append_row(0, log_volatility[:returns_rows - 1]), step);
  returns ~ student_t(degrees_of_freedom, 0, exp(level + log_volatility));
}
"""
